"""Everything that is known about one attempt of a run.

Adding a fact twice, or facts in another order, leaves the same state. That is what lets an
auditor merge what it holds with what a database or another node's file holds.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from google.protobuf.message import Message

from gradaudit_auditor.correlate.observations import Observations
from gradaudit_protos.v1.ingest_pb2 import Batch, Finding, Model, Progress, Rank, RunEnd, Topology

# The worst first.
SEVERITIES = ("error", "warning", "info")
MAX_DROP_REASONS = 16
MAX_LAST_WORDS = 64
MAX_NOT_AUDITED = 16
MAX_PROCESSES = 4096


class Moment(NamedTuple):
    """One step, as its process and as the script number it."""

    step: int | None = None
    global_step: int | None = None


class Report:
    """One rank's finding: the fields that rules compare, and the rest still serialised."""

    __slots__ = (
        "_own",
        "_shared",
        "action",
        "born",
        "count",
        "diagnosing",
        "failed",
        "has_cause",
        "id",
        "kind",
        "last",
        "last_round",
        "measured",
        "model",
        "norm",
        "place",
        "poisoned",
        "provisional",
        "rank",
        "received",
        "remains",
        "resolved",
        "revision",
        "role",
        "round",
        "severity",
        "share_overflows",
        "step",
        "time",
        "usual_norm",
        "verdict",
        "wait",
        "waited",
    )

    def __init__(self, rank: int, finding: Finding, received: float) -> None:
        cause, evidence = finding.cause, finding.evidence
        # When the first revision arrived, on the auditor's clock.
        self.received = received
        self._shared = finding.SerializeToString()
        self.revision = finding.revision
        self.kind = finding.kind
        self.severity = finding.severity if finding.severity in SEVERITIES else "error"
        self.role = finding.role
        self.model = finding.model
        self.round = finding.round
        self.last_round = max(finding.round, finding.last_round)
        self.step = finding.step if finding.HasField("step") else None
        self.count = max(1, finding.count)
        self.born = Moment(self.step, optional(finding, "global_step"))
        # The latest step that it has touched.
        self.last = _last_moment(finding, self.born)
        self.action = evidence.action
        self.poisoned = evidence.weights_poisoned
        self.diagnosing = finding.diagnosing
        self.provisional = finding.provisional
        self.resolved = finding.resolved
        self.verdict = finding.verdict
        self.has_cause = cause.ByteSize() > 0
        self.place = _place(finding) if self.has_cause else None
        self.share_overflows = evidence.share_overflows
        self.failed = evidence.collective_failed
        # A `Wait` and a `Remains`, or None. As copies, they do not keep the whole batch alive.
        self.wait, self.remains = _copy(finding, "wait"), _copy(finding, "remains")
        self._read_own(rank, finding, b"")

    def completed(self, rank: int, own: Finding, payload: bytes) -> "Report":
        """One rank's report in a fold, of which this is the shared part. They share its memory."""
        report = object.__new__(Report)
        for name in self.__slots__:
            setattr(report, name, getattr(self, name))
        report._read_own(rank, own, payload)
        return report

    def _read_own(self, rank: int, own: Finding, payload: bytes) -> None:
        evidence = own.evidence
        self.rank, self._own = rank, payload
        self.id = own.id
        self.time = own.time if 0 < own.time < math.inf else self.received
        self.measured = evidence.HasField("local_max")
        self.norm = evidence.norm
        self.usual_norm = evidence.usual_norm
        self.waited = evidence.waited_seconds if math.isfinite(evidence.waited_seconds) else 0.0

    @property
    def payload(self) -> bytes:
        """The serialised `Finding`."""
        return self._shared + self._own

    @property
    def size(self) -> int:
        return len(self._shared) + len(self._own)

    def finding(self) -> Finding:
        return Finding.FromString(self.payload)

    def precedence(self) -> tuple[float, bool, int, int, str]:
        """The least of several reports speaks for them all."""
        step = math.inf if self.step is None else self.step
        return (step, not self.has_cause, self.rank, self.round, self.id)


def optional(message: Message, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def _copy(finding: Finding, name: str) -> Any:
    part = optional(finding, name)
    return None if part is None else type(part).FromString(part.SerializeToString())


def furthest(reports: Iterable[Report]) -> Report:
    """The report that reaches the latest round."""
    return min(reports, key=lambda report: (-report.last_round, report.precedence()))


def _last_moment(finding: Finding, born: Moment) -> Moment:
    if finding.count <= 1 and born.step is not None:
        return born
    if finding.HasField("last_step"):
        return Moment(finding.last_step, optional(finding, "last_global_step"))
    return Moment(max(finding.step, finding.round, finding.last_round))


def _place(finding: Finding) -> str | None:
    """Where the cause lies: its lines, or failing those its tensor."""
    cause = finding.cause
    if cause.HasField("site") or cause.HasField("saved_site"):
        return repr([(site.file, site.line) for site in (cause.site, cause.saved_site)])
    return repr(cause.tensor) if cause.HasField("tensor") else None


@dataclass(slots=True)
class Episode:
    """The reports of one kind about one round of one model."""

    model: str
    round: int
    reports: dict[tuple[int, str], Report] = field(default_factory=dict)
    # A rule's conclusion, kept until the reports change.
    memo: Any = None

    def first_received(self) -> float:
        return min(report.received for report in self.reports.values())

    def ranks(self) -> set[int]:
        return {rank for rank, _ in self.reports}


@dataclass(slots=True)
class Member:
    """One rank of the attempt."""

    host: str
    device: str
    # Its serialised `Rank`.
    identity: bytes
    goodbye: bool = False
    # Where it was as it said goodbye, by model.
    last_words: dict[str, Progress] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)
    agent_errors: int = 0
    # How many findings each of its processes had made when it said goodbye.
    made: dict[str, int] = field(default_factory=dict)
    not_audited: tuple[str, ...] = ()
    # Its own description of each model that has a topology, by key.
    models: dict[str, Model] = field(default_factory=dict)

    def note_batch(self, batch: Batch) -> bool:
        """Take a batch's counters and goodbye. Returns whether anything changed."""
        changed = batch.agent_errors > self.agent_errors
        self.agent_errors = max(self.agent_errors, batch.agent_errors)
        for reason, count in batch.dropped.items():
            room = reason in self.dropped or len(self.dropped) < MAX_DROP_REASONS
            if room and count > self.dropped.get(reason, 0):
                self.dropped[reason] = count
                changed = True
        if batch.not_audited:
            known, self.not_audited = (
                self.not_audited,
                _bounded(*self.not_audited, *batch.not_audited),
            )
            changed |= known != self.not_audited
        for model in batch.models:
            if model.HasField("topology") and model != self.models.get(model.key):
                self.models[model.key] = Model.FromString(model.SerializeToString())
                changed = True
        for process, count in batch.findings_made.items():
            if len(self.made) < MAX_PROCESSES:
                self.made[process[:200]] = count
        if batch.goodbye:
            self.goodbye = changed = True
            for progress in batch.progress[:MAX_LAST_WORDS]:
                self.last_words[progress.model] = last_words(progress)
        return changed


def _bounded(*reasons: str) -> tuple[str, ...]:
    return tuple(sorted({reason[:500] for reason in reasons})[:MAX_NOT_AUDITED])


def last_words(progress: Progress) -> Progress:
    """A copy of where the rank is, without its history."""
    return Progress(
        model=progress.model,
        step=progress.step,
        round=progress.round,
        joined=progress.joined,
        in_collective=progress.in_collective,
        stack=progress.stack[:64],
        activity=progress.activity,
        skipped_backward_step=progress.skipped_backward_step
        if progress.HasField("skipped_backward_step")
        else None,
    )


@dataclass(frozen=True, kw_only=True, slots=True)
class Ending:
    """The wrappers' word on how the job ended."""

    exit_status: int = 0
    stopped: bool = False
    interrupted: bool = False
    not_audited: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "not_audited", _bounded(*self.not_audited))

    @classmethod
    def of(cls, end: RunEnd) -> "Ending":
        return cls(
            exit_status=end.exit_status,
            stopped=end.stopped,
            interrupted=end.interrupted,
            not_audited=tuple(end.not_audited),
        )

    def merged(self, other: "Ending | None") -> "Ending":
        """Combine two nodes' endings. A failure on either is a failure."""
        if other is None:
            return self
        return Ending(
            exit_status=max(self.exit_status, other.exit_status, key=lambda s: (abs(s), s)),
            stopped=self.stopped or other.stopped,
            interrupted=self.interrupted or other.interrupted,
            not_audited=self.not_audited + other.not_audited,
        )


@dataclass(kw_only=True, slots=True)
class Facts:
    run_id: str
    run_name: str
    attempt_id: str
    started: float
    world_size: int
    stall_seconds: float
    report_seconds: float
    node_only: bool
    ending: Ending | None = None
    members: dict[int, Member] = field(default_factory=dict)
    models: dict[str, Model] = field(default_factory=dict)
    reports: dict[tuple[int, str], Report] = field(default_factory=dict)
    observations: Observations = field(default_factory=Observations)
    finding_bytes: int = 0
    _episodes: dict[str, dict[tuple[str, int], Episode]] = field(default_factory=dict)

    @classmethod
    def of(cls, rank: Rank) -> "Facts":
        """Start from the first rank that reports."""

        def bounded(value: float, default: float, most: float) -> float:
            return min(value, most) if value > 0 else default

        return cls(
            run_id=rank.run_id,
            run_name=rank.run_name or rank.run_id,
            attempt_id=rank.attempt_id,
            started=bounded(rank.attempt_started, 0, 1e11),
            world_size=rank.world_size,
            stall_seconds=bounded(rank.stall_seconds, 300, 1e9),
            report_seconds=bounded(rank.report_seconds, 1, 600),
            node_only=rank.node_only,
        )

    @property
    def settle_seconds(self) -> float:
        """How long the rest of the ranks may take to report what one of them has reported."""
        return 2 * self.report_seconds + 2

    @property
    def others_elsewhere(self) -> bool:
        """Whether the ranks that never reported here may be reporting to another node's auditor."""
        return self.node_only and len(self.members) < self.world_size

    def add_member(self, rank: Rank) -> bool:
        if rank.rank in self.members:
            return False
        self.members[rank.rank] = Member(rank.host, rank.device, rank.SerializeToString())
        return True

    def add_model(self, model: Model) -> bool:
        known = self.models.get(model.key)
        if known is None:
            known = self.models[model.key] = Model()
            known.CopyFrom(model)
            if model.HasField("topology"):  # It is the sender's own, and its member keeps it.
                known.topology.Clear()
            known.group_ranks[:] = sorted(set(model.group_ranks))
            return True
        changed = False
        if len(model.parameter_names) > len(known.parameter_names):
            known.parameter_names[:] = model.parameter_names
            changed = True
        if model.custom_reduction and not known.custom_reduction:
            known.custom_reduction = changed = True
        if model.trial.HasField("learning_rate") and not known.trial.HasField("learning_rate"):
            known.trial.learning_rate, changed = model.trial.learning_rate, True
        return changed

    def add_report(self, report: Report) -> bool:
        """Keep the highest revision. Returns whether anything changed."""
        key = (report.rank, report.id)
        old = self.reports.get(key)
        if old is not None:
            if old.revision >= report.revision:
                return False
            report.received = min(report.received, old.received)
            self.finding_bytes -= old.size
            episode = self._episodes[old.kind][old.model, old.round]
            del episode.reports[key]
            episode.memo = None
            if not episode.reports:
                del self._episodes[old.kind][old.model, old.round]
        self.reports[key] = report
        self.finding_bytes += report.size
        episodes = self._episodes.setdefault(report.kind, {})
        if (report.model, report.round) not in episodes:
            episodes[report.model, report.round] = Episode(report.model, report.round)
        episode = episodes[report.model, report.round]
        episode.reports[key] = report
        episode.memo = None
        return True

    def kinds(self) -> list[str]:
        return sorted(self._episodes)

    def episodes(self, kind: str) -> list[Episode]:
        """Earliest first."""
        return sorted(self._episodes.get(kind, {}).values(), key=lambda e: (e.round, e.model))

    def by_generation(self, kind: str) -> list[list[Episode]]:
        found: dict[int, list[Episode]] = {}
        for episode in self.episodes(kind):
            found.setdefault(self.generation(episode.model), []).append(episode)
        return [found[generation] for generation in sorted(found)]

    def group(self, model: str) -> Sequence[int]:
        """The ranks that train a model together."""
        known = self.models.get(model)
        return known.group_ranks if known and known.group_ranks else range(self.world_size)

    def generation(self, model: str) -> int:
        """Equal for models that train together. The trials of a sweep share no incident."""
        return self.models[model].trial.generation if model in self.models else 0

    def topology(self, model: str, rank: int) -> Topology:
        member = self.members.get(rank)
        return member.models[model].topology if member and model in member.models else Topology()

    def equal_ranks(self, model: str, rank: int) -> Sequence[int]:
        """The ranks that ought to hold the same weights of a model as this one does."""
        return self.topology(model, rank).equal_ranks or self.group(model)

    def first_equal(self, model: str, rank: int) -> int:
        """The number under which observations of those ranks are kept."""
        return min(self.topology(model, rank).equal_ranks, default=0)

    def equals_under(self, model: str, first: int) -> list[Model]:
        """How the ranks with that number describe the model. Empty without a topology."""
        described = (rank for rank, member in self.members.items() if model in member.models)
        same = (rank for rank in sorted(described) if self.first_equal(model, rank) == first)
        return [self.members[rank].models[model] for rank in same]
