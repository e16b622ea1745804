"""What a launch came to. The summary and `--report` are both made from this."""

from dataclasses import dataclass, field

from gradaudit_auditor.queries import Document

# Beside the reasons of `gradaudit_auditor.unknowns`, these only a wrapper can give.
AUDITOR_AWAY = "auditor_away"
OTHER_NODES = "other_nodes"
NOTHING_AUDITED = "nothing_audited"
UNFINISHED = "unfinished"


@dataclass(frozen=True, kw_only=True, slots=True)
class Outcome:
    incidents: list[Document] = field(default_factory=list)
    # Why there may be more incidents. Only while this is empty does none mean all clear.
    unknown: list[Document]
    # Whether a query finds the incidents now.
    stored: bool = False

    def fails_on(self, severity: str) -> bool:
        """Whether it is unknown, or has an incident of at least this severity."""
        failing = {"error", severity}
        return bool(self.unknown) or any(each["severity"] in failing for each in self.incidents)

    @classmethod
    def unknown_since(cls, reason: str, summary: str) -> "Outcome":
        return cls(unknown=[{"reason": reason, "summary": summary, "ranks": [], "rank_count": 0}])
