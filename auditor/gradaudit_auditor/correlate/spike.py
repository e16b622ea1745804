"""Decides which of the ranks that left their own history of gradient norms are an incident."""

from gradaudit_auditor.correlate.facts import Episode, Facts, Report, furthest
from gradaudit_auditor.correlate.incident import Incident, steps_skipped
from gradaudit_auditor.correlate.nonfinite import INCIDENTS_PER_CAUSE
from gradaudit_auditor.correlate.patience import Patience
from gradaudit_protos.v1.ingest_pb2 import ROLE_RECEIVED

# Of several ranks that spike with no known cause, one this far below the largest is no origin.
DWARFED_RATIO = 20
# A lone spike with no known cause must be this many times the peers' median norm.
PEER_RATIO = 2
# A spike's update upsets every rank for about this long.
AFTERMATH_ROUNDS = 10
# Each set of rows is a fault of its own, up to this many.
INCIDENTS_WITH_ROWS = 20


def spike_incidents(facts: Facts, patience: Patience) -> list[Incident]:
    return [
        incident
        for episodes in facts.by_generation("gradient_spike")
        for incident in _by_fault(facts, episodes, patience)
    ]


def _by_fault(facts: Facts, episodes: list[Episode], patience: Patience) -> list[Incident]:
    incidents: list[Incident] = []
    by_fault: dict[object, Incident] = {}
    # The rounds that each incident has counted, so that two models' spikes count once.
    counted: set[tuple[tuple[object, ...], int]] = set()
    latest: Incident | None = None
    for episode in episodes:
        spikes = _spikes(facts, episode, patience)
        if not spikes:
            continue
        ranks = tuple(sorted({report.rank for report in spikes if report.role != ROLE_RECEIVED}))
        lead = min(spikes, key=Report.precedence)
        count = max(report.count for report in spikes)
        last = furthest(spikes)
        rows = tuple(sorted({row for each in spikes for row in each.finding().cause.rows}))
        severity = "info" if all(each.severity == "info" for each in spikes) else "warning"
        fault = (severity, rows and (rows,), None if rows else lead.place or ranks)
        incident = by_fault.get(fault)
        if incident is None and latest is not None and latest.severity == severity:
            aftermath = episode.round <= latest.last_round + AFTERMATH_ROUNDS
            full = len(incidents) >= (INCIDENTS_WITH_ROWS if rows else INCIDENTS_PER_CAUSE)
            if full or (aftermath and _may_follow(lead, latest)):
                incident = latest
        if incident is None:
            incident = by_fault[fault] = Incident.led_by(
                lead,
                (episode.model, episode.round),
                severity=severity,
                origin_ranks=ranks,
                received_ranks=sorted({each.rank for each in _received(episode)} - set(ranks)),
                count=count,
                last_round=last.last_round,
                last=last.last,
                provisional=True,
            )
            incident.finding.cause.rows[:] = rows
            _explain(incident, lead)
            incidents.append(incident)
        elif (incident.key, episode.round) not in counted:
            incident.recur(lead, ranks, count, last)
        else:
            continue
        incident.provisional &= all(each.provisional for each in spikes)
        incident.skipped_steps += steps_skipped(lead.action, count)
        counted.add((incident.key, episode.round))
        latest = incident
    return incidents


def _received(episode: Episode) -> list[Report]:
    """Their norms have spiked, and their replays do not show that it began with them."""
    return [report for report in episode.reports.values() if report.role == ROLE_RECEIVED]


def _may_follow(report: Report, earlier: Incident) -> bool:
    """Whether it can be the effect of that spike's update. A dropped step has none."""
    cause = report.finding().cause
    applied = not earlier.skipped_steps or earlier.finding.cause.phase == "optimizer"
    return applied and not cause.rows and cause.phase in ("", "optimizer")


def _decided(facts: Facts, episode: Episode, reports: list[Report]) -> list[Report]:
    """The ranks have judged the step themselves. Peers can only show that one is no origin."""
    explained = [each for each in reports if each.has_cause or each.action == "skip"]
    if len(reports) > 1:
        largest = max(each.norm for each in reports)
        rest = (each for each in reports if not (each.has_cause or each.action == "skip"))
        return explained + [each for each in rest if each.norm * DWARFED_RATIO >= largest]
    peers = facts.observations.peer_norms.get((episode.model, episode.round))
    # A spike of one layer or of the loss has no norm to compare.
    ordinary = peers is not None and 0 < reports[0].norm < PEER_RATIO * peers.median
    return explained if ordinary else reports


def _spikes(facts: Facts, episode: Episode, patience: Patience) -> list[Report]:
    """The reports that stand out. Empty while reports that could change that are still due."""
    group_size = len(facts.group(episode.model))
    own = [report for report in episode.reports.values() if report.role != ROLE_RECEIVED]
    if received := _received(episode):
        # Its origin may still be replaying, and may have another norm for being another stage.
        awaited = not own and len(received) < group_size
        if awaited and patience.waits(episode.first_received(), facts.settle_seconds):
            return []
        return own or received
    peers = facts.observations.peer_norms.get((episode.model, episode.round))
    complete = len(own) >= group_size or (peers is not None and peers.complete)
    if not complete and patience.waits(episode.first_received(), facts.settle_seconds):
        return []
    return _decided(facts, episode, own)


def _explain(incident: Incident, lead: Report) -> None:
    """The agent's own words stand wherever it has any."""
    finding, evidence = incident.finding, incident.finding.evidence
    finding.summary = finding.summary or (
        f"the gradient norm jumped from {lead.usual_norm:.3g} to {lead.norm:.3g}"
    )
    evidence.why = evidence.why or "The gradient is finite, but far above its recent history."
    evidence.fix = evidence.fix or (
        "Look at this step's batch for an outlier or a sentinel value, and then at the learning"
        " rate and the previous update."
    )
