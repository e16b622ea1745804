"""Turns what ranks saw into what happened to the run. Nothing here reads a clock or does I/O."""

from gradaudit_auditor.correlate.drift import drift_incidents
from gradaudit_auditor.correlate.duplicates import duplicate_incidents
from gradaudit_auditor.correlate.facts import Facts
from gradaudit_auditor.correlate.incident import Incident
from gradaudit_auditor.correlate.local import local_incidents, overflow_incidents
from gradaudit_auditor.correlate.nonfinite import nonfinite_incidents
from gradaudit_auditor.correlate.patience import Patience
from gradaudit_auditor.correlate.spike import spike_incidents
from gradaudit_auditor.correlate.stall import stall_incidents
from gradaudit_auditor.correlate.symptoms import link_symptoms
from gradaudit_auditor.correlate.trials import trial_documents
from gradaudit_protos.kinds import DECLARED

# How many rounds after its cause a drift or a stall still follows from it.
AFTERMATH_ROUNDS = 2

_CROSS_RANK = {name for name, kind in DECLARED.items() if kind.compares_ranks}
_CAUSES = {name for name, kind in DECLARED.items() if kind.splits_ranks}


def correlate(facts: Facts, patience: Patience) -> list[Incident]:
    """Return an attempt's incidents. The same facts give the same ones in any arrival order."""
    incidents = nonfinite_incidents(facts, patience) + overflow_incidents(facts)
    for kind in facts.kinds():
        if kind not in _CROSS_RANK:
            incidents += local_incidents(facts, kind, patience)
    incidents += spike_incidents(facts, patience) + duplicate_incidents(facts, patience)
    for effect in drift_incidents(facts, patience) + stall_incidents(facts, patience):
        cause = next((other for other in incidents if _follows(facts, effect, other)), None)
        if cause is None:
            incidents.append(effect)
        elif not effect.held:
            cause.finding.evidence.notes.append(f"As a result, {effect.finding.summary}.")
    shown = [incident for incident in incidents if not incident.held]
    link_symptoms(facts, shown)
    trials = trial_documents(facts.models.values()) if shown else {}
    for incident in shown:
        incident.trial = trials.get(incident.model)
    return shown


def _follows(facts: Facts, effect: Incident, cause: Incident) -> bool:
    if cause.severity != "error" or cause.kind not in _CAUSES or cause.kind == effect.kind:
        return False
    if facts.generation(cause.model) != facts.generation(effect.model):
        return False
    if cause.model != effect.model and set(facts.group(cause.model)).isdisjoint(
        facts.group(effect.model)
    ):
        return False
    if effect.last_round < cause.round:
        return False
    if cause.kind == "replica_drift":
        ours, theirs = set(effect.origin_ranks), set(cause.origin_ranks)
        if not ours & theirs:
            return False
    if effect.kind == "replica_drift" and cause.kind != "nonfinite":
        return True
    return effect.round <= cause.last_round + AFTERMATH_ROUNDS
