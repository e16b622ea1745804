"""One attempt as an auditor holds it: its facts, its live ranks, and what is not stored yet."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gradaudit_auditor import history, unknowns
from gradaudit_auditor.config import Limits
from gradaudit_auditor.correlate import correlate
from gradaudit_auditor.correlate.facts import MAX_DROP_REASONS, Ending, Facts, Report, optional
from gradaudit_auditor.correlate.incident import Incident
from gradaudit_auditor.correlate.layers import nearest_to_limits
from gradaudit_auditor.correlate.patience import Patience
from gradaudit_auditor.errors import BadRequestError, LimitError
from gradaudit_auditor.history import Outline
from gradaudit_auditor.ingest.blame import RECONNECT_SECONDS
from gradaudit_auditor.ingest.checks import check_batch, check_finding, check_id, parse
from gradaudit_auditor.ingest.observer import Observer
from gradaudit_auditor.ingest.vitals import Vitals
from gradaudit_auditor.store.records import (
    Change,
    IncidentRecord,
    StoredAttempt,
    Summary,
    dump_member,
    dump_settings,
)
from gradaudit_protos.folds import has_only_own_fields
from gradaudit_protos.v1.ingest_pb2 import Batch, Finding, Progress, Rank

# The stored step is at most this old, and the stored sign of life at most the second.
PROGRESS_SECONDS = 5
HEARTBEAT_SECONDS = 15
OUTLIVED_SECONDS = 60
# What a finding costs in memory beside its own bytes.
_FINDING_OVERHEAD = 400


@dataclass(slots=True)
class _Unsaved:
    """The keys of rows that differ from the database."""

    ranks: set[int] = field(default_factory=set)
    models: set[str] = field(default_factory=set)
    findings: set[tuple[int, str]] = field(default_factory=set)
    observations: set[tuple[str, str, int]] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.ranks or self.models or self.findings or self.observations)


class Attempt:
    """Does no I/O: `change` hands out what to write, and `saved` or `unsaved` says how it went."""

    def __init__(self, facts: Facts, limits: Limits, *, auditor: str, now: float) -> None:
        self.facts = facts
        self.observer = Observer(facts)
        self.summary = Summary()
        self.heard = now
        self.listening_since = now
        # How many streams carry each rank. Two may for a moment, as a node reconnects.
        self.connected: dict[int, int] = {}
        # How many errors and warnings name each rank as their origin.
        self.suspects: Counter[int] = Counter()
        self.unresolved_stalls = 0
        # The furthest round of each model, since this auditor began to listen.
        self.rounds: dict[str, int] = {}
        # Of its incidents. None until it has been correlated.
        self.outlines: list[Outline] | None = None
        # When this auditor first stored each of its incidents, by id.
        self.shown: dict[str, float] = {}
        self._vitals = Vitals(facts)
        self._limits = limits
        self._auditor = self._owner = auditor
        self._version = 0
        self._unsaved = _Unsaved()
        self._incident_hashes: dict[str, int] = {}
        # Most incidents do not change from one correlation to the next, and are costly to write.
        self._records: dict[object, tuple[Incident, IncidentRecord]] = {}
        self._saved_summary: Summary | None = None
        self._saved_at = 0.0
        self._exited = 0
        self._streamed = False
        self._delivered = False
        # When correlation is next due, if ever.
        self._correlate_at: float | None = 0.0
        self._was_closed = False
        self._outlived_since: float | None = None
        # In a world of one: the latest round and step of each model.
        self._alone_at: dict[str, tuple[int, int]] = {}
        # There too: the latest generation of models.
        self._generation = 0

    @classmethod
    def resume(
        cls, stored: StoredAttempt, limits: Limits, *, auditor: str, now: float
    ) -> "Attempt":
        attempt = cls(stored.new_facts(), limits, auditor=auditor, now=now)
        attempt.heard = stored.heard
        attempt.reconcile(stored)
        return attempt

    def reconcile(self, stored: StoredAttempt | None) -> None:
        """Take in what another writer stored, or prepare to store everything if it is all gone."""
        facts = self.facts
        self._correlate_at = 0.0
        if stored is None or stored.version < self._version:
            self._unsaved = _Unsaved(
                set(facts.members),
                set(facts.models),
                set(facts.reports),
                set(facts.observations.keys()),
            )
        self._version = stored.version if stored else 0
        self._incident_hashes = stored.incident_hashes if stored else {}
        self._saved_summary = stored.summary if stored else None
        if stored is None:
            return
        stored.merge_into(facts)
        self._vitals.recall(stored.observations)
        self.heard = max(self.heard, stored.heard)
        if not self._streamed:
            self._owner = stored.auditor
            self.summary.state = stored.summary.state
        self._advance(stored.summary.step, stored.summary.global_step)
        self.summary.totals = dict(Counter(self.summary.totals) | Counter(stored.summary.totals))
        self._count_members()

    def connect(self, rank: Rank) -> None:
        self.connected[rank.rank] = self.connected.get(rank.rank, 0) + 1
        self._streamed, self._delivered, self._owner = True, False, self._auditor
        member = self.facts.members.get(rank.rank)
        # A paused wrapper may still pass on the start of a process that has long said goodbye.
        if member is not None and member.goodbye and rank.process_id not in member.made:
            member.goodbye = False
            self._unsaved.ranks.add(rank.rank)

    def disconnect(self, rank: int) -> None:
        self.connected[rank] -= 1
        if not self.connected[rank]:
            del self.connected[rank]

    def add(self, rank: Rank, batch: Batch, now: float, *, spooled: bool = False) -> dict[str, int]:
        """Take all of a batch or none. Returns the revisions to acknowledge once saved."""
        facts, number = self.facts, rank.rank
        if number >= facts.world_size:
            raise BadRequestError(
                f"rank {number} is outside this attempt's {facts.world_size} ranks"
            )
        self._check(number, batch)
        if facts.add_member(rank):
            self._unsaved.ranks.add(number)
        self._delivered |= spooled
        self._take(number, batch, now, spooled=spooled)
        if spooled and batch.HasField("end"):
            self.end(Ending.of(batch.end))
        return {each.id: facts.reports[number, each.id].revision for each in batch.findings}

    def add_from(self, rank: int, batch: Batch, now: float) -> None:
        """Take a later batch of a rank that `add` has taken one of."""
        self._check_member(rank)
        self._check(rank, batch)
        self._take(rank, batch, now, spooled=False)

    def add_fold(self, shared: bytes, parts: Sequence[tuple[int, bytes]], now: float) -> None:
        """Take all or none of the findings that are `shared` with one rank's part added."""
        finding = parse(Finding, shared)
        check_finding(finding)
        common, reports = self._report(0, finding, now), []
        for rank, payload in parts:
            self._check_member(rank)
            own = parse(Finding, payload)
            check_id("a finding's id", own.id)
            if not has_only_own_fields(own):
                raise BadRequestError("a rank's part of a fold has a field that must be shared")
            reports.append(common.completed(rank, own, payload))
        self._check_room([(each.rank, each.id, each.size) for each in reports])
        self.heard = max(self.heard, now)
        for report in reports:
            self._keep(report)
        self._advance_to(common, finding)

    def _take(self, rank: int, batch: Batch, now: float, *, spooled: bool) -> None:
        facts = self.facts
        self.heard = max(self.heard, now)
        self.observer.silent.discard(rank)
        if facts.members[rank].note_batch(batch):
            self._unsaved.ranks.add(rank)
        for model in batch.models:
            if facts.add_model(model):
                self._unsaved.models.add(model.key)
        for progress in batch.progress:
            if facts.ending is not None and not spooled:
                self._doubt_ending(progress.step, now)
            self._follow(progress)
            self.observer.add(rank, progress, now)
            self._vitals.add(progress)
        for finding in batch.findings:
            self._keep(report := self._report(rank, finding, now))
            self._advance_to(report, finding)

    def _report(self, rank: int, finding: Finding, now: float) -> Report:
        if finding.kind == "rank_stall":
            self.observer.number(finding)
        return Report(rank, finding, now)

    def _keep(self, report: Report) -> None:
        if self.facts.add_report(report):
            self._unsaved.findings.add((report.rank, report.id))

    def _advance_to(self, report: Report, finding: Finding) -> None:
        current = self.facts.generation(report.model) >= self._generation
        if current and report.last_round >= self._alone_at.get(report.model, (0, 0))[0]:
            self._advance(*(report.last if finding.HasField("last_step") else report.born))

    def end(self, ending: Ending) -> None:
        self.facts.ending = ending.merged(self.facts.ending)
        self._correlate_at = 0.0

    @property
    def settled(self) -> bool:
        """Nothing waits to be stored or decided."""
        return not self._unsaved and self._correlate_at is None

    def change(self, now: float, label: str, *, wanted: bool = False) -> Change | None:
        """What to write now. With `wanted`, somebody waits for it and there always is one."""
        facts, summary = self.facts, self.summary
        if not (facts.members or wanted):
            # Every batch so far was refused.
            self._correlate_at = None
            return None
        if self._unsaved.ranks:
            self._count_members()
        summary.state = self._state(now)
        summary.ending = facts.ending
        closed = self._closed()
        self._unsaved.observations |= self.observer.observe(
            now, listening_since=self.listening_since, closed=closed
        )
        summary.near_limit = nearest_to_limits(facts.observations.layers.values())
        unsaved = self._unsaved
        records = None
        due = self._correlate_at is not None and now >= self._correlate_at
        if unsaved or due or closed != self._was_closed:
            records = self._correlate(Patience(now, closed))
            summary.unknown = unknowns.of_attempt(facts)
            self._was_closed = closed
        changed = [r for r in records or () if self._incident_hashes.get(r.id) != hash(r.body)]
        withdrawn = (
            []
            if records is None
            else sorted(self._incident_hashes.keys() - {r.id for r in records})
        )
        saved = self._saved_summary
        news = (
            bool(unsaved or changed or withdrawn) or saved is None or saved.ending != facts.ending
        )
        if not (news or wanted or self._heartbeat_due(now)):
            return None

        self._unsaved = _Unsaved()
        rows = StoredAttempt(
            run_id=facts.run_id,
            run_name=facts.run_name,
            attempt_id=facts.attempt_id,
            version=self._version,
            auditor=self._owner,
            heard=now if self.connected else self.heard,
            settings=dump_settings(facts),
            summary=replace(summary),
            ranks=[(rank, dump_member(facts.members[rank])) for rank in unsaved.ranks],
            models=[(key, facts.models[key].SerializeToString()) for key in unsaved.models],
            observations=[(*key, facts.observations.dump(*key)) for key in unsaved.observations],
        )
        rows.observations += self._vitals.rows(
            self.observer.ledgers, self.connected, now, last=closed
        )
        return Change(
            rows=rows,
            label=label,
            reports=[facts.reports[key] for key in sorted(unsaved.findings)],
            incidents=changed,
            withdrawn=withdrawn,
            heartbeat=not news,
        )

    def saved(self, change: Change, version: int, now: float) -> None:
        self._version = version
        self._saved_summary, self._saved_at = change.rows.summary, now
        self.shown |= {
            one.id: now for one in change.incidents if one.id not in self._incident_hashes
        }
        self._incident_hashes.update({one.id: hash(one.body) for one in change.incidents})
        for id in change.withdrawn:
            del self._incident_hashes[id]

    def unsaved(self, change: Change) -> None:
        rows = change.rows
        self._unsaved.ranks.update(row[0] for row in rows.ranks)
        self._unsaved.models.update(row[0] for row in rows.models)
        self._unsaved.findings.update((report.rank, report.id) for report in change.reports)
        observed = set(self.facts.observations.keys())
        self._unsaved.observations |= observed.intersection(row[:3] for row in rows.observations)
        self._vitals.unsaved()
        self._correlate_at = 0.0

    def _check(self, rank: int, batch: Batch) -> None:
        facts, limits = self.facts, self._limits
        check_batch(batch, facts.world_size)
        if batch.models:
            new = {model.key for model in batch.models if model.key not in facts.models}
            if len(facts.models) + len(new) > limits.models_per_attempt:
                raise LimitError(
                    "models", f"an attempt may have {limits.models_per_attempt} models"
                )
        if batch.findings:
            self._check_room([(rank, each.id, each.ByteSize()) for each in batch.findings])

    def _check_member(self, rank: int) -> None:
        if rank not in self.facts.members:
            raise BadRequestError(f"the first batch of rank {rank} was refused")

    def _check_room(self, findings: Sequence[tuple[int, str, int]]) -> None:
        """Refuse findings, each a rank, an id and a size, that would exceed the limit."""
        facts, most = self.facts, self._limits.finding_bytes
        total = facts.finding_bytes + _FINDING_OVERHEAD * len(facts.reports)
        for rank, id, size in findings:
            old = facts.reports.get((rank, id))
            total += size + (-old.size if old else _FINDING_OVERHEAD)
        if total > most:
            raise LimitError("findings", f"an attempt may have {most} bytes of findings")

    def _doubt_ending(self, step: int, now: float) -> None:
        """An ending came from one node. If steps go on long after, that node has merely left."""
        self._outlived_since = self._outlived_since or now
        if now - self._outlived_since > OUTLIVED_SECONDS and step > (self.summary.step or 0):
            self.facts.ending = self._outlived_since = None

    def _follow(self, progress: Progress) -> None:
        """A lone process counts its steps from 0 again in each trial."""
        if progress.model in self.facts.models:
            self.rounds[progress.model] = max(progress.round, self.rounds.get(progress.model, 0))
        if self.facts.world_size == 1 and progress.model in self.facts.models:
            # What was stored before this auditor started may be from an earlier trial.
            stored = 0 if self._alone_at else self.summary.step or 0
            number, step = self._alone_at.get(progress.model, (0, stored))
            generation = self.facts.generation(progress.model)
            if progress.round < number + (generation < self._generation):
                return
            self._alone_at[progress.model] = (progress.round, progress.step)
            if progress.step < step or generation > self._generation:
                self.summary.step, self._generation = None, max(generation, self._generation)
        self._advance(progress.step, optional(progress, "global_step"))

    def _advance(self, step: int | None, global_step: int | None) -> None:
        summary = self.summary
        if step is not None and (summary.step is None or step >= summary.step):
            moved, summary.step = step != summary.step, step
            # One from an earlier step would pass for the latest.
            if global_step is not None or moved:
                summary.global_step = global_step

    def _count_members(self) -> None:
        members, summary = self.facts.members.values(), self.summary
        dropped: Counter[str] = Counter()
        for member in members:
            if member.dropped:
                dropped.update(member.dropped)
        self._exited = sum(member.goodbye for member in members)
        summary.ranks = len(members)
        summary.dropped = dict(sorted(dropped.items())[:MAX_DROP_REASONS])
        summary.agent_errors = sum(member.agent_errors for member in members)

    def _state(self, now: float) -> str:
        if self.facts.members and self._exited == len(self.facts.members):
            return "finished"
        if self.connected:
            return "running"
        if self.facts.ending is not None:
            return "lost"
        if self._streamed:
            grace = 3 * self.facts.report_seconds + 5
        elif self._owner != self._auditor:
            return self.summary.state
        else:
            grace = RECONNECT_SECONDS
        alive = self.summary.state == "running" or self._streamed
        return (
            "running" if alive and now - max(self.heard, self.listening_since) < grace else "lost"
        )

    def _closed(self) -> bool:
        """Whether no more reports are expected."""
        if self.facts.ending is not None or self._exited >= self.facts.world_size:
            return True
        elsewhere = self._owner != self._auditor and self.summary.state == "running"
        if self.connected or elsewhere:
            return False
        return self._delivered or self.summary.state == "lost"

    def _correlate(self, patience: Patience) -> list[IncidentRecord]:
        incidents = correlate(self.facts, patience)
        self._correlate_at = patience.deadline
        counts = Counter(f"{incident.kind}/{incident.severity}" for incident in incidents)
        self.summary.incidents = dict(counts)
        self.summary.totals = dict(Counter(self.summary.totals) | counts)
        self.suspects = Counter()
        for incident in incidents:
            if incident.severity != "info" and not incident.resolved:
                self.suspects.update(incident.origin_ranks)
        self.unresolved_stalls = sum(i.kind == "rank_stall" and not i.resolved for i in incidents)
        records: dict[object, tuple[Incident, IncidentRecord]] = {}
        for incident in incidents:
            key = (
                incident.kind,
                incident.key,
                len(self.facts.models),
                incident.rank in self.facts.members,
            )
            known = self._records.get(key)
            if known is None or known[0] != incident:
                known = (incident, IncidentRecord.of(incident, self.facts))
            records[key] = known
        self._records = records
        self.outlines = [record.outline for _, record in records.values()]
        self.summary.weights = history.weights(self.outlines, self.facts.attempt_id)
        return [record for _, record in records.values()]

    def _heartbeat_due(self, now: float) -> bool:
        age, saved = abs(now - self._saved_at), self._saved_summary
        if self.summary != saved:
            return age >= PROGRESS_SECONDS or saved is None or saved.state != self.summary.state
        return bool(self.connected) and age >= HEARTBEAT_SECONDS
