"""Links an incident to another that explains it, so that the user reads the cause first."""

from collections.abc import Sequence

from gradaudit_auditor.correlate.facts import Facts
from gradaudit_auditor.correlate.incident import Incident

# Each makes the updates wrong in every step, and a run with one spikes or diverges sooner or later.
_CORRUPT_UPDATES = ("stale_gradient", "wrong_gradient")
# The update of a spike shows in the gradient within so many steps.
_STEPS_TO_SHOW = 2


def link_symptoms(facts: Facts, incidents: Sequence[Incident]) -> None:
    alarms = [each for each in incidents if each.severity != "info"]
    for effect in filter(_may_be_a_symptom, alarms):
        others = (each for each in alarms if each is not effect and each.model == effect.model)
        causes = (each for each in others if _explains(each, effect))
        if cause := min(causes, key=lambda each: each.finding.step, default=None):
            effect.symptom_of = {"incident": cause.id(facts), "kind": cause.kind}


def _may_be_a_symptom(incident: Incident) -> bool:
    of_an_update = incident.kind == "gradient_spike" and incident.finding.cause.phase == "optimizer"
    return of_an_update or _has_diverged(incident) or _is_bare_spike(incident)


def _has_diverged(incident: Incident) -> bool:
    return incident.kind == "nonfinite" and incident.finding.evidence.HasField("divergence")


def _is_bare_spike(incident: Incident) -> bool:
    """One that no batch, operation or single update has been shown to cause."""
    finding = incident.finding
    bare = finding.evidence.HasField("divergence") or not finding.cause.ByteSize()
    return incident.kind == "gradient_spike" and bare


def _explains(cause: Incident, effect: Incident) -> bool:
    step, since = cause.finding.step, effect.finding.evidence.divergence.step
    if cause.kind in _CORRUPT_UPDATES:
        return step <= effect.finding.step
    if _has_diverged(effect):
        has_cause = cause.kind == "gradient_spike" and not _is_bare_spike(cause)
        return has_cause and abs(since - step) <= _STEPS_TO_SHOW
    since = cause.finding.evidence.divergence.step
    return _has_diverged(cause) and _is_bare_spike(effect) and since <= effect.finding.step <= step
