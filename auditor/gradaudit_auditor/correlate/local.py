"""Faults that each rank finds by itself: conflicts, mutations, cut gradients, scaler overflows."""

from collections import defaultdict

from gradaudit_auditor.correlate.facts import SEVERITIES, Episode, Facts, Report, furthest
from gradaudit_auditor.correlate.incident import Incident
from gradaudit_auditor.correlate.nonfinite import DIAGNOSIS_SECONDS
from gradaudit_auditor.correlate.patience import Patience


def overflow_incidents(facts: Facts) -> list[Incident]:
    """Routine overflows under a GradScaler: one incident for each model, with nobody to blame."""
    by_model: dict[str, list[Report]] = defaultdict(list)
    for episode in facts.episodes("scaler_overflow"):
        by_model[episode.model] += episode.reports.values()
    return [
        Incident.led_by(
            min(_earliest(facts, reports), key=Report.precedence),
            (model,),
            severity=min((report.severity for report in reports), key=SEVERITIES.index),
            count=_count(reports),
            last_round=furthest(reports).last_round,
            last=furthest(reports).last,
        )
        for model, reports in by_model.items()
    ]


def local_incidents(facts: Facts, kind: str, patience: Patience) -> list[Incident]:
    """One incident for each place in the code, however many ranks and steps meet it."""
    return [
        incident
        for episodes in facts.by_generation(kind)
        for incident in _by_place(facts, episodes, patience)
    ]


def _by_place(facts: Facts, own: list[Episode], patience: Patience) -> list[Incident]:
    by_round: dict[int, list[Episode]] = defaultdict(list)
    for episode in own:
        by_round[episode.round].append(episode)
    groups: dict[str | None, list[Report]] = {}
    keys: dict[str | None, tuple[int, int]] = {}
    for number, episodes in by_round.items():
        reports = [report for episode in episodes for report in episode.reports.values()]
        places = _places(reports)
        for position, place in enumerate(places):
            keys.setdefault(place, (number, position))
        for report in reports:
            groups.setdefault(report.place or places[0], []).append(report)

    incidents: list[Incident] = []
    for place, key in keys.items():
        incident = _incident(facts, groups[place], key)
        if place is None and incident.diagnosing and incidents:
            # Its cause, once known, may be that of an earlier incident.
            received = min(report.received for report in groups[place])
            incident.held = patience.waits(received, DIAGNOSIS_SECONDS)
        incidents.append(incident)
    return incidents


def _places(reports: list[Report]) -> list[str | None]:
    """A round's places in the order in which ranks met them, which later reports only extend."""
    positions: dict[str, int] = {}
    seen: dict[int, int] = defaultdict(int)
    for report in sorted(reports, key=lambda report: (report.time, report.id)):
        position = seen[report.rank]
        seen[report.rank] += 1
        if report.place is not None:
            positions[report.place] = min(position, positions.get(report.place, position))
    return [*sorted(positions, key=lambda place: (positions[place], place))] or [None]


def _earliest(facts: Facts, reports: list[Report]) -> list[Report]:
    """The reports that may be the first. Models that share a key each count from 0."""
    if facts.world_size > 1:
        return reports
    first = min(report.round for report in reports)
    return [report for report in reports if report.round == first]


def _count(reports: list[Report]) -> int:
    counts: dict[int, int] = defaultdict(int)
    for report in reports:
        counts[report.rank] += report.count
    return max(counts.values())


def _incident(facts: Facts, reports: list[Report], key: tuple[int, int]) -> Incident:
    lead = min(_earliest(facts, reports), key=Report.precedence)
    generation = facts.generation(lead.model)
    origins = [report for report in reports if report.step == lead.step]
    incident = Incident.led_by(
        lead,
        (*key, generation) if generation else key,
        severity=min((report.severity for report in reports), key=SEVERITIES.index),
        origin_ranks=sorted({report.rank for report in origins}),
        round=key[0],
        last_round=furthest(reports).last_round,
        last=furthest(reports).last,
        count=_count(reports),
        diagnosing=any(report.diagnosing for report in origins),
        resolved=all(report.resolved for report in reports),
    )
    explained = [report for report in reports if report.place is not None]
    if lead.place is None and explained:
        incident.finding = min(explained, key=Report.precedence).finding()
        if lead.step is not None:
            incident.finding.step = lead.step
        incident.finding.ClearField("global_step")
        if (first := lead.finding()).HasField("global_step"):
            incident.finding.global_step = first.global_step
    return incident
