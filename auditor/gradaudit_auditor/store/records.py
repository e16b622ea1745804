"""What goes into the store and comes out of it, apart from any SQL."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from gradaudit_auditor.acknowledgements import Acknowledgement
from gradaudit_auditor.correlate.facts import Ending, Facts, Member, Report
from gradaudit_auditor.correlate.incident import Incident
from gradaudit_auditor.history import Outline
from gradaudit_auditor.stored_json import from_fields
from gradaudit_protos.v1.ingest_pb2 import Batch, Finding, Model, Rank

_SETTINGS = ("started", "world_size", "stall_seconds", "report_seconds", "node_only")


@dataclass(kw_only=True, slots=True)
class Summary:
    """An attempt in a few numbers, for `runs` and for metrics."""

    # `running`, `finished` or `lost`, as far as the ranks themselves show.
    state: str = "lost"
    ending: Ending | None = None
    ranks: int = 0
    step: int | None = None
    global_step: int | None = None
    # Both by `kind/severity`: the incidents that there are, and the most that there ever were.
    incidents: dict[str, int] = field(default_factory=dict)
    totals: dict[str, int] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)
    agent_errors: int = 0
    # From `unknowns.of_attempt`. None if an older release stored it.
    unknown: list[dict[str, Any]] | None = None
    # From `history.weights`. None if an older release stored it.
    weights: dict[str, Any] | None = None
    # The layers that head for their dtype's limit.
    near_limit: list[dict[str, Any]] = field(default_factory=list)

    def outcome(self) -> str:
        """The state that users see, in which the wrapper's word counts for more."""
        ending = self.ending
        if ending is None:
            return self.state
        if ending.stopped:
            return "stopped"
        if ending.interrupted:
            return "interrupted"
        return "failed" if ending.exit_status else "finished"

    def dump(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def load(cls, text: str) -> "Summary":
        fields = json.loads(text)
        ending = fields.get("ending") and from_fields(Ending, fields["ending"])
        return from_fields(cls, {**fields, "ending": ending})


@dataclass(frozen=True, kw_only=True, slots=True)
class IncidentRecord:
    id: str
    kind: str
    severity: str
    time: float
    body: str
    # Host, device and how many faults.
    host_faults: tuple[tuple[str, str, int], ...]
    last_time: float
    outline: Outline

    @classmethod
    def of(cls, incident: Incident, facts: Facts) -> "IncidentRecord":
        document = incident.document(facts)
        members = (facts.members.get(rank) for rank in incident.host_faults)
        faults = Counter((member.host, member.device) for member in members if member)
        return cls(
            id=document["id"],
            kind=incident.kind,
            severity=incident.severity,
            time=incident.time,
            body=json.dumps(document, allow_nan=False, separators=(",", ":")),
            host_faults=tuple((*place, count) for place, count in sorted(faults.items())),
            last_time=incident.last_time,
            outline=Outline.of(document),
        )


@dataclass(kw_only=True, slots=True)
class StoredAttempt:
    """An attempt's rows."""

    run_id: str
    run_name: str
    attempt_id: str
    version: int
    auditor: str
    heard: float
    settings: str
    summary: Summary
    ranks: list[tuple[int, bytes]] = field(default_factory=list)
    models: list[tuple[str, bytes]] = field(default_factory=list)
    # Rank, id, revision, when it was received, and the `Finding`.
    findings: list[tuple[int, str, int, float, bytes]] = field(default_factory=list)
    # Subject, model, round and JSON.
    observations: list[tuple[str, str, int, str]] = field(default_factory=list)
    # A hash of each incident's body, by id.
    incident_hashes: dict[str, int] = field(default_factory=dict)

    def new_facts(self) -> Facts:
        ids = {"run_id": self.run_id, "run_name": self.run_name, "attempt_id": self.attempt_id}
        return from_fields(Facts, json.loads(self.settings) | ids)

    def merge_into(self, facts: Facts) -> None:
        for _, payload in self.ranks:
            batch = Batch.FromString(payload)
            facts.add_member(batch.rank)
            facts.members[batch.rank.rank].note_batch(batch)
        for _, payload in self.models:
            facts.add_model(Model.FromString(payload))
        for rank, id, revision, received, payload in self.findings:
            known = facts.reports.get((rank, id))
            if known is None or known.revision < revision:
                facts.add_report(Report(rank, Finding.FromString(payload), received))
        for row in self.observations:
            facts.observations.load(*row)
        if self.summary.ending is not None:
            facts.ending = self.summary.ending.merged(facts.ending)


@dataclass(kw_only=True, slots=True)
class Change:
    """The rows of an attempt that are new or different. `rows.version` is the one last read."""

    rows: StoredAttempt
    label: str
    # The findings to write, which `rows` lacks, and how many of them `write_ahead` has written.
    reports: list[Report] = field(default_factory=list)
    written_ahead: int = 0
    incidents: list[IncidentRecord] = field(default_factory=list)
    withdrawn: list[str] = field(default_factory=list)
    # Only the summary changed, which no other writer needs to know.
    heartbeat: bool = False


@dataclass(kw_only=True, slots=True)
class StoredRun:
    label: str
    ending: Ending | None
    # By attempt id: when it started, and its summary.
    attempts: dict[str, tuple[float, Summary]]
    # Of its incidents, by attempt id.
    outlines: dict[str, list[Outline]] = field(default_factory=dict)
    # When each attempt last reported.
    heard: dict[str, float] = field(default_factory=dict)
    # By incident id.
    acknowledgements: dict[str, Acknowledgement] = field(default_factory=dict)


def dump_settings(facts: Facts) -> str:
    return json.dumps({name: getattr(facts, name) for name in _SETTINGS})


def dump_member(member: Member) -> bytes:
    batch = Batch(
        rank=Rank.FromString(member.identity),
        models=member.models.values(),
        progress=member.last_words.values(),
        dropped=member.dropped,
        agent_errors=member.agent_errors,
        goodbye=member.goodbye,
        findings_made=member.made,
        not_audited=member.not_audited,
    )
    return batch.SerializeToString()


def load_ending(text: Any) -> Ending | None:
    return from_fields(Ending, json.loads(text)) if text else None
