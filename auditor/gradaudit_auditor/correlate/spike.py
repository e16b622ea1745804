"""Decides which of the ranks that left their own history of gradient norms are an incident."""

from gradaudit_auditor.correlate.facts import Episode, Facts, Report, furthest
from gradaudit_auditor.correlate.incident import Incident, name_ranks, steps_skipped
from gradaudit_auditor.correlate.nonfinite import INCIDENTS_PER_CAUSE
from gradaudit_auditor.correlate.patience import Patience
from gradaudit_protos.v1.ingest_pb2 import ROLE_ORIGIN, ROLE_RECEIVED

# A rank stands out when its norm is this many times its peers' median.
PEER_RATIO = 20
# The same for a rank that has judged the step against its own spread.
DECIDED_PEER_RATIO = 2
# All ranks together stand out when each is this many times its own usual norm.
SHARED_RATIO = 1000
# A spike's update upsets every rank for about this long.
AFTERMATH_ROUNDS = 10
# Each set of rows is a fault of its own, up to this many.
INCIDENTS_WITH_ROWS = 20
# The roles of ranks that have judged the step themselves.
_JUDGED = (ROLE_ORIGIN, ROLE_RECEIVED)


def spike_incidents(facts: Facts, patience: Patience) -> list[Incident]:
    incidents: list[Incident] = []
    by_fault: dict[object, Incident] = {}
    # The rounds that each incident has counted, so that two models' spikes count once.
    counted: set[tuple[tuple[object, ...], int]] = set()
    latest: Incident | None = None
    for episode in facts.episodes("gradient_spike"):
        spikes, peer_norm = _spikes(facts, episode, patience)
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
            if lead.role in _JUDGED and (full or (aftermath and _may_follow(lead, latest))):
                incident = latest
            elif full and peer_norm is not None:
                incident = incidents[0]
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
            )
            incident.finding.cause.rows[:] = rows
            if lead.role in _JUDGED or len(facts.group(episode.model)) == 1:
                _explain_alone(incident, lead)
            else:
                _explain(incident, lead, peer_norm)
            incidents.append(incident)
        elif (incident.key, episode.round) not in counted:
            incident.recur(lead, ranks, count, last)
        else:
            continue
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
        return [each for each in reports if each in explained or each.norm * PEER_RATIO >= largest]
    peers = facts.observations.peer_norms.get((episode.model, episode.round))
    # A spike of one layer or of the loss has no norm to compare.
    ordinary = peers is not None and 0 < reports[0].norm < DECIDED_PEER_RATIO * peers.median
    return explained if ordinary else reports


def _spikes(
    facts: Facts, episode: Episode, patience: Patience
) -> tuple[list[Report], float | None]:
    """The reports that stand out, and the peers' norm unless all ranks stand out together."""
    group_size = len(facts.group(episode.model))
    decided = [report for report in episode.reports.values() if report.role == ROLE_ORIGIN]
    if received := _received(episode):
        # Its origin may still be replaying, and may have another norm for being another stage.
        awaited = not decided and len(received) < group_size
        if awaited and patience.waits(episode.first_received(), facts.settle_seconds):
            return [], None
        return decided or received, None
    if decided:
        peers = facts.observations.peer_norms.get((episode.model, episode.round))
        heard = len(decided) >= group_size or (peers is not None and peers.complete)
        if not heard and patience.waits(episode.first_received(), facts.settle_seconds):
            return [], None
        return _decided(facts, episode, decided), None
    reports = [report for report in episode.reports.values() if report.norm > 0]
    if len({report.rank for report in reports}) >= group_size:
        if all(report.norm >= SHARED_RATIO * report.usual_norm for report in reports):
            return reports, None
        median = sorted(report.norm for report in reports)[(len(reports) - 1) // 2]
    else:
        peers = facts.observations.peer_norms.get((episode.model, episode.round))
        if peers is None:
            return [], None
        if not peers.complete and patience.waits(episode.first_received(), facts.settle_seconds):
            return [], None
        median = peers.median
    return [report for report in reports if report.norm >= PEER_RATIO * median], median


def _explain_alone(incident: Incident, lead: Report) -> None:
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


def _explain(incident: Incident, lead: Report, peer_norm: float | None) -> None:
    finding = incident.finding
    if peer_norm is None:
        finding.summary = (
            f"the gradient norm of every rank jumped, on rank {lead.rank} from"
            f" {lead.usual_norm:.3g} to {lead.norm:.3g}"
        )
        finding.evidence.why = (
            "All ranks left their recent history by three orders of magnitude in one step, which"
            " often comes just before training diverges."
        )
        finding.evidence.fix = (
            "Check the learning rate and the previous update, and clip gradients if you do not."
        )
        return
    finding.summary = (
        f"the gradient norm of {name_ranks(incident.origin_ranks)} is {lead.norm:.3g} where the"
        f" peers' is {peer_norm:.3g}"
    )
    finding.evidence.why = (
        f"The local gradient of rank {lead.rank} is finite, but far above both its peers' and its"
        f" own usual {lead.usual_norm:.3g}. Averaging hides this in the logged norm."
    )
    finding.evidence.fix = (
        "Look at that rank's batch for this step: an outlier or a sentinel value in the inputs or"
        " targets is the usual cause."
    )
