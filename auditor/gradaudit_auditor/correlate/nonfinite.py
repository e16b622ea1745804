"""Tells the ranks where a NaN or Inf was born from the ranks it spread to."""

from dataclasses import dataclass

from gradaudit_auditor.correlate.checkpoints import borrow_checkpoint
from gradaudit_auditor.correlate.facts import SEVERITIES, Episode, Facts, Moment, Report, furthest
from gradaudit_auditor.correlate.incident import Incident, name_ranks, shown_time, steps_skipped
from gradaudit_auditor.correlate.patience import Patience
from gradaudit_protos.v1.ingest_pb2 import ROLE_ORIGIN, ROLE_RECEIVED, ROLE_SUSPECT, Finding

# Past this many incidents with one cause, other ranks' repeats are recurrences of the first.
INCIDENTS_PER_CAUSE = 3
# How long a possible recurrence stays hidden while its diagnosis runs.
DIAGNOSIS_SECONDS = 120


@dataclass(frozen=True, kw_only=True, slots=True)
class _Reading:
    """What the reports of one episode say."""

    group_size: int
    # `origin`, `reduce`, `suspects` or `unknown`.
    source: str
    lead: Report
    origins: tuple[int, ...]
    suspects: tuple[int, ...]
    received: tuple[int, ...]
    phase: str
    signature: tuple[object, ...]
    severity: str
    count: int
    # The report that reaches the latest round.
    last: Report
    action: str
    poisoned: bool
    # The weights were poisoned, and are finite again.
    restored: bool
    first_received: float
    complete: bool
    diagnosing: bool
    unreproduced: tuple[int, ...]


def nonfinite_incidents(facts: Facts, patience: Patience) -> list[Incident]:
    incidents: list[Incident] = []
    by_signature: dict[tuple[object, ...], list[Incident]] = {}
    by_origins: dict[tuple[object, ...], Incident] = {}
    # By model: the incident of its latest episode, that episode's origins and its last round.
    latest: dict[str, tuple[Incident, tuple[int, ...], int]] = {}
    # The latest reading of each generation.
    before: dict[int, _Reading] = {}
    for episode, reading in _own_faults(facts):
        generation = facts.generation(episode.model)
        shared, before[generation] = _shares_a_step(before.get(generation), reading), reading
        previous, origins, last_round = latest.get(episode.model, (None, (), 0))
        if previous and episode.round <= last_round + 1 and _continues(reading, origins):
            count = _new_steps(previous, reading, max(0, reading.last.last_round - last_round))
            previous.count += count
            previous.reach(reading.last)
            _follow_weights(previous, reading, min(count, reading.count - shared))
            latest[episode.model] = (previous, origins, max(last_round, reading.last.last_round))
            continue
        signature = (generation, *reading.signature)
        alike = by_signature.setdefault(signature, [])
        incident = by_origins.get((signature, reading.origins))
        unreproduced = reading.lead.verdict == "not_reproduced"
        if incident is None and len(alike) >= INCIDENTS_PER_CAUSE and not unreproduced:
            incident = alike[0]
        if incident is None:
            incident = _incident(facts, episode, reading)
            incident.held = _may_change(facts, reading, incidents, alike, patience)
            incidents.append(incident)
            alike.append(incident)
            by_origins[signature, reading.origins] = incident
        else:
            count = _new_steps(incident, reading, reading.count)
            incident.recur(reading.lead, reading.origins, count, reading.last)
        _follow_weights(incident, reading, reading.count - shared)
        incident.host_faults += reading.unreproduced
        incident.last_time = max(incident.last_time, shown_time(reading.lead))
        latest[episode.model] = (incident, reading.origins, reading.last.last_round)
    return incidents


def _own_faults(facts: Facts) -> list[tuple[Episode, _Reading]]:
    """With several optimizers and no wrapper, a peer meets one value in each optimizer's model."""
    read = [(e, _read(e, len(facts.group(e.model)))) for e in facts.episodes("nonfinite")]
    explained = {each.lead.step: each.lead.model for _, each in read if each.source == "origin"}

    def is_an_echo(model: str, reading: _Reading) -> bool:
        by_hand = facts.topology(model, reading.lead.rank).equal_if_shown
        elsewhere = explained.get(reading.lead.step, model) != model
        return by_hand and elsewhere and reading.source in ("unknown", "suspects")

    return [(episode, each) for episode, each in read if not is_an_echo(episode.model, each)]


def _shares_a_step(earlier: _Reading | None, reading: _Reading) -> bool:
    """Whether it begins in the step in which the other ended: in another model or micro-batch."""
    if earlier is None or reading.lead.round > earlier.last.last_round + 1:
        return False
    return earlier.action == reading.action and _same_step(earlier.last.last, reading.lead.born)


def _new_steps(incident: Incident, reading: _Reading, most: int) -> int:
    adjacent = reading.lead.round <= incident.last_round + 1
    return min(most, reading.count - (adjacent and _same_step(incident.last, reading.lead.born)))


def _same_step(one: Moment, other: Moment) -> bool:
    return one.step is not None and one.step == other.step


def _follow_weights(incident: Incident, reading: _Reading, new_steps: int) -> None:
    """Any occurrence may be skipped or may poison the weights, and not only the first."""
    incident.skipped_steps += max(0, steps_skipped(reading.action, new_steps))
    if reading.poisoned:
        if incident.poisoned is None or incident.resolved:
            incident.poisoned = reading.lead.born
        incident.resolved = reading.restored


def _continues(reading: _Reading, earlier_origins: tuple[int, ...]) -> bool:
    if reading.source in ("reduce", "unknown"):
        return True
    return reading.phase == "input" and reading.origins == earlier_origins


def _may_change(
    facts: Facts,
    reading: _Reading,
    earlier: list[Incident],
    alike: list[Incident],
    patience: Patience,
) -> bool:
    """Whether reports that are still due could fold this episode into an earlier incident."""
    if reading.diagnosing:
        origins = set(reading.origins or reading.suspects)
        could_recur = len(earlier) >= INCIDENTS_PER_CAUSE or any(
            origins.issubset(other.origin_ranks) for other in earlier
        )
        if could_recur and patience.waits(reading.first_received, DIAGNOSIS_SECONDS):
            return True
    if reading.complete or not patience.waits(reading.first_received, facts.settle_seconds):
        return False
    if reading.source != "origin":
        return True
    rivals = earlier if reading.phase == "input" else alike
    return any(set(reading.origins) < set(other.origin_ranks) for other in rivals)


def _read(episode: Episode, group_size: int) -> _Reading:
    if episode.memo is None or episode.memo.group_size != group_size:
        episode.memo = _weigh(episode, group_size)
    reading: _Reading = episode.memo
    return reading


def _weigh(episode: Episode, group_size: int) -> _Reading:
    reports = list(episode.reports.values())
    born = [report for report in reports if report.role == ROLE_ORIGIN]
    suspects = [report for report in reports if report.role == ROLE_SUSPECT]
    received = {report.rank for report in reports if report.role == ROLE_RECEIVED}
    ranks = {report.rank for report in reports}
    complete = len(ranks) >= group_size
    if not born and len(suspects) == 1 and len(received - {suspects[0].rank}) >= group_size - 1:
        born = suspects
    elif not born and group_size == 1 and not all(report.measured for report in reports):
        born = reports  # It has no peer to have received the value from.

    if born:
        source, lead = "origin", min(born, key=Report.precedence)
        culprits = [report for report in born if report.step in (lead.step, None)]
    elif suspects:
        source, lead, culprits = "suspects", min(suspects, key=Report.precedence), []
    elif len(received) >= group_size and all(report.measured for report in reports):
        culprits = [report for report in reports if report.share_overflows]
        source, lead = "reduce", min(culprits or reports, key=Report.precedence)
    else:
        source, lead, culprits = "unknown", min(reports, key=Report.precedence), []

    origins = {report.rank for report in culprits}
    cause = lead.finding().cause
    signature: tuple[object, ...] = (source,)
    if source == "origin":
        site = (cause.site.file, cause.site.line)
        signature = (cause.phase, cause.op, cause.module, site, lead.verdict)
    poisoned = [report for report in reports if report.poisoned]
    blamed = culprits or suspects or reports
    return _Reading(
        group_size=group_size,
        source=source,
        lead=lead,
        origins=tuple(sorted(origins)),
        suspects=tuple(sorted({report.rank for report in suspects})),
        received=tuple(sorted((ranks if born else received) - origins)),
        phase=cause.phase if source == "origin" else "",
        signature=signature,
        severity=min((report.severity for report in blamed), key=SEVERITIES.index),
        count=max(report.count for report in reports),
        last=furthest(reports),
        action="stop" if any(report.action == "stop" for report in reports) else lead.action,
        poisoned=bool(poisoned),
        restored=all(report.resolved for report in poisoned),
        first_received=episode.first_received(),
        complete=complete,
        diagnosing=any(report.diagnosing for report in culprits or suspects),
        unreproduced=tuple(
            sorted({report.rank for report in culprits if report.verdict == "not_reproduced"})
        ),
    )


def _incident(facts: Facts, episode: Episode, reading: _Reading) -> Incident:
    incident = Incident.led_by(
        reading.lead,
        (episode.model, episode.round),
        severity=reading.severity,
        origin_ranks=reading.origins,
        received_ranks=reading.received,
        count=reading.count,
        last_round=reading.last.last_round,
        last=reading.last.last,
        diagnosing=reading.diagnosing,
    )
    if not incident.finding.HasField("checkpoint"):
        borrow_checkpoint(incident.finding, episode)
    if reading.source != "origin":
        _explain(facts, incident.finding, reading)
    return incident


def _explain(facts: Facts, finding: Finding, reading: _Reading) -> None:
    """No rank is known to have made the value, so no rank's diagnosis stands for the incident."""
    evidence = finding.evidence
    tensor = finding.cause.tensor
    finding.ClearField("cause")
    finding.verdict = ""
    if reading.source == "reduce":
        finding.cause.phase = "reduce"
        if tensor:
            finding.cause.tensor = tensor
        finding.summary = "finite gradients overflowed while they were reduced"
        evidence.why = "Every rank's gradient was finite before communication, and not after it."
        if reading.origins:
            evidence.why += (
                f" The gradient of {name_ranks(reading.origins)} alone exceeds the dtype in which"
                " gradients are sent."
            )
        evidence.fix = (
            "Send gradients in a dtype with a wider range, such as bfloat16 or float32, or find"
            " out why they are this large."
        )
    elif reading.source == "suspects":
        finding.summary = "a gradient is not finite, and its origin cannot be told"
        evidence.why = (
            f"The value showed on {name_ranks(reading.suspects)} before the reduction, but it may"
            " have come there through a collective in the model."
        )
    else:
        silent = reading.group_size - len(reading.received)
        finding.summary = "the reduced gradient is not finite, and its origin is unknown"
        if silent <= 0:
            evidence.why = "No rank found it in its own gradient, and not all could measure theirs."
        else:
            evidence.why = (
                f"The ranks that reported only received the value. {silent:,} of"
                f" {reading.group_size:,} ranks did not report"
                + (": only one node reports to this auditor." if facts.others_elsewhere else ".")
            )
        evidence.fix = ""
