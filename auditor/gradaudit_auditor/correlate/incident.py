"""An incident, and the JSON document that users see of it."""

import hashlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import Message

from gradaudit_auditor.correlate.facts import Facts, Moment, Report, optional
from gradaudit_protos.v1.ingest_pb2 import Cause, Finding, Rank, Topology

# Twelve hex digits keep a million incidents apart.
ID_LENGTH = 12
MAX_LISTED = 64
MAX_RECURRENCES = 20


@dataclass(kw_only=True, slots=True)
class Incident:
    # What the id is made of: nothing that a later finding or revision changes.
    key: tuple[object, ...]
    kind: str
    severity: str
    model: str
    round: int
    last_round: int
    # The latest step that it has touched.
    last: Moment = field(default_factory=Moment)
    time: float
    # The rank whose job is described.
    rank: int
    # Holds the step, summary, cause and evidence. It is the incident's own copy.
    finding: Finding
    origin_ranks: Sequence[int] = ()
    received_ranks: Sequence[int] = ()
    count: int = 1
    resolved: bool = False
    diagnosing: bool = False
    # Reports that are still due may fold it into another, so it is not shown yet.
    held: bool = False
    recurrences: list[dict[str, Any]] = field(default_factory=list)
    recurrence_count: int = 0
    # The rank of each fault that a replay did not reproduce, and the time of the latest.
    host_faults: list[int] = field(default_factory=list)
    last_time: float = 0.0
    # How many of its steps were dropped, and the one that put a NaN or Inf into the weights.
    skipped_steps: int = 0
    poisoned: Moment | None = None
    # Later steps may yet make it an `info`.
    provisional: bool = False
    # As the document has them.
    trial: dict[str, Any] | None = None
    symptom_of: dict[str, str] | None = None

    @classmethod
    def led_by(cls, lead: Report, key: tuple[object, ...], **fields: Any) -> "Incident":
        defaults = {
            "kind": lead.kind,
            "severity": lead.severity,
            "model": lead.model,
            "round": lead.round,
            "last_round": lead.last_round,
            "last": lead.last,
            "time": shown_time(lead),
            "rank": lead.rank,
            "finding": lead.finding(),
        }
        return cls(key=key, **{**defaults, **fields})

    def reach(self, report: Report) -> None:
        """Extend it to the last step of a report. Rounds only rise, where steps may start again."""
        if report.last_round >= self.last_round:
            self.last_round, self.last = report.last_round, report.last

    def recur(self, lead: Report, origin_ranks: Sequence[int], count: int, last: Report) -> None:
        """Take in a later occurrence of the same fault, which reaches as far as `last`."""
        self.count += count
        self.reach(last)
        self.last_time = max(self.last_time, shown_time(lead))
        self.recurrence_count += 1
        if len(self.recurrences) < MAX_RECURRENCES:
            self.recurrences.append(
                {
                    **lead.born._asdict(),
                    "time": timestamp(shown_time(lead)),
                    "origin_ranks": list(origin_ranks[:MAX_LISTED]),
                    "count": count,
                }
            )

    def id(self, facts: Facts) -> str:
        text = repr((facts.run_id, facts.attempt_id, self.kind, *self.key))
        return hashlib.sha256(text.encode()).hexdigest()[:ID_LENGTH]

    def document(self, facts: Facts) -> dict[str, Any]:
        finding, cause = self.finding, self.finding.cause
        born = Moment(optional(finding, "step"), optional(finding, "global_step"))
        last = self.last if self.count > 1 else born
        members = [facts.members[rank] for rank in self.origin_ranks if rank in facts.members]
        speaker = facts.members.get(self.rank)
        job = Rank.FromString(speaker.identity).job if speaker else {}
        model = facts.models.get(self.model)
        return {
            "id": self.id(facts),
            "run": facts.run_name,
            "kind": self.kind,
            "severity": self.severity,
            **born._asdict(),
            "time": timestamp(self.time),
            "origin_ranks": list(self.origin_ranks),
            "origin_hosts": list(dict.fromkeys(member.host for member in members if member.host)),
            "origin_positions": [
                {"rank": rank, **position}
                for rank in self.origin_ranks[:MAX_LISTED]
                if (position := _position(facts.topology(self.model, rank)))
            ],
            "verdict": finding.verdict or None,
            "summary": finding.summary or self.kind.replace("_", " "),
            "cause": {
                **{
                    name: optional(cause, name)
                    for name in ("phase", "op", "module", "tensor", "writer")
                },
                "site": _line(cause, "site"),
                "saved_site": _line(cause, "saved_site"),
                "rows": list(cause.rows) or None,
            },
            "onset": as_document(finding.onset) if finding.HasField("onset") else None,
            "checkpoint": as_document(finding.checkpoint) if finding.checkpoint.path else None,
            "later_checkpoints": [as_document(each) for each in finding.later_checkpoints],
            "run_id": facts.run_id,
            "attempt": facts.attempt_id,
            "model": (model.class_name or None) if model else None,
            "model_key": self.model or None,
            "trial": self.trial,
            "symptom_of": self.symptom_of,
            "count": self.count,
            "last_step": last.step,
            "last_global_step": last.global_step,
            "world_size": facts.world_size,
            "skipped_steps": self.skipped_steps,
            "poisoned": self.poisoned and self.poisoned._asdict(),
            "resolved": self.resolved,
            "diagnosing": self.diagnosing,
            "provisional": self.provisional,
            "received_ranks": list(self.received_ranks[:MAX_LISTED]),
            "received_count": len(self.received_ranks),
            "job": dict(sorted(job.items())),
            "evidence": {
                **as_document(finding.evidence),
                **{
                    name: as_document(getattr(cause, name)) if _line(cause, name) else None
                    for name in ("site", "saved_site")
                },
            },
            "recurrences": self.recurrences,
            "recurrence_count": self.recurrence_count,
        }


def steps_skipped(action: str, count: int) -> int:
    """How many of the steps that a fault touched were dropped, with training going on."""
    return {"skip": count, "stop": count - 1}.get(action, 0)


def shown_time(report: Report) -> float:
    """The rank's own time, unless its clock runs ahead of the auditor's."""
    return min(report.time, report.received)


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def name_ranks(ranks: Sequence[int]) -> str:
    """`rank 3`, `ranks 1 and 2`, or the first few and a count."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if len(ranks) <= 5:
        return f"ranks {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"
    return f"ranks {', '.join(map(str, ranks[:4]))} and {len(ranks) - 4:,} more"


def as_document(message: Message) -> dict[str, Any]:
    """Every field by its proto name. Unset optional fields and non-finite numbers are null."""

    def plain(value: Any) -> Any:
        if isinstance(value, Message):
            return as_document(value)
        if isinstance(value, float):
            return value if math.isfinite(value) else None
        return value if isinstance(value, str | int) else [plain(item) for item in value]

    return {
        entry.name: None
        if entry.has_presence and not message.HasField(entry.name)
        else plain(getattr(message, entry.name))
        for entry in message.DESCRIPTOR.fields
    }


def _position(topology: Topology) -> dict[str, Any] | None:
    position = {name: optional(topology, name) for name in ("replica", "shard", "part")}
    if set(position.values()) == {None} and not topology.stages:
        return None
    return position | {"stages": list(topology.stages)}


def _line(cause: Cause, name: str) -> dict[str, Any] | None:
    site = getattr(cause, name)
    return {"file": site.file, "line": site.line} if site.file else None
