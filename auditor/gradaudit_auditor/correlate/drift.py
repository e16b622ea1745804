"""Replicas whose weights should be equal and are not."""

from gradaudit_auditor.correlate.facts import Facts
from gradaudit_auditor.correlate.incident import MAX_LISTED, Incident, name_ranks
from gradaudit_auditor.correlate.observations import DigestSample, Drift
from gradaudit_auditor.correlate.patience import Patience
from gradaudit_protos.v1.ingest_pb2 import Finding, Model


def drift_incidents(facts: Facts, patience: Patience) -> list[Incident]:
    observations = facts.observations
    drifts = {key: drift for (key, _), drift in observations.drifts.items()}
    for (key, _), sample in observations.samples.items():
        known, sampled = drifts.get(key), _across_nodes(facts, key, sample)
        if sampled is not None:
            drifts[key] = sampled if known is None else sampled.merged(known)
    incidents = []
    for key, drift in sorted(drifts.items()):
        model = facts.models.get(key, Model())
        if model.custom_reduction and drift.reduced_norms_differ:
            continue
        first = 0 if drift.clean_round is None else drift.clean_round + 1
        incidents.append(
            Incident(
                key=(key,),
                kind="replica_drift",
                severity="error",
                model=key,
                round=first,
                last_round=drift.round,
                time=drift.time,
                rank=drift.odd_ranks[0] if drift.odd_ranks else min(facts.members, default=0),
                finding=_describe(drift, model),
                origin_ranks=drift.odd_ranks,
                held=not drift.complete and patience.waits(drift.time, facts.settle_seconds),
            )
        )
    return incidents


def _across_nodes(facts: Facts, model: str, sample: DigestSample) -> Drift | None:
    """Compare the digests that several nodes kept. They hold no norms, so hooks are exempt."""
    if model not in facts.models or facts.models[model].custom_reduction:
        return None
    group_size = len(facts.group(model))
    rounds: dict[int, list[list[int]]] = {}
    for number, _, ranks in sample.digests:
        rounds.setdefault(number, []).append(ranks)
    clean = None
    for number, camps in sorted(rounds.items()):
        compared = sum(map(len, camps))
        if len(camps) == 1:
            clean = number if compared >= group_size else clean
            continue
        largest = max(camps, key=len)
        odd = [rank for camp in camps if camp is not largest for rank in camp]
        return Drift(
            round=number,
            time=sample.time,
            clean_round=clean,
            step=max(0, number - 1) if number == 0 or clean == number - 1 else None,
            odd_ranks=sorted(odd) if 2 * len(largest) > group_size else [],
            global_steps=sample.global_steps,
            compared=compared,
            complete=True,
            bypassed=sample.bypassed,
        )
    return None


def _name_steps(drift: Drift, *rounds: int) -> str:
    """`step 4` or `steps 4 to 9`, as the script numbers them if that is known."""
    noun = "step" if len(rounds) == 1 else "steps"
    known = tuple(drift.global_steps.get(str(number)) for number in rounds)
    if None in known or known == rounds:
        return f"{noun} {' to '.join(map(str, rounds))}"
    return f"global {noun} {' to '.join(map(str, known))}"


def _describe(drift: Drift, model: Model) -> Finding:
    finding = Finding(step=drift.step, global_step=drift.global_step)
    if drift.step is not None and (born := str(max(0, drift.round - 1))) in drift.global_steps:
        finding.global_step = drift.global_steps[born]
    evidence = finding.evidence
    names = [model.parameter_names[i] for i in drift.parameters if i < len(model.parameter_names)]
    if names:
        finding.cause.tensor = names[0]
        evidence.parameters.extend(names[:MAX_LISTED])
        evidence.parameter_count = len(names)
        if drift.parameters_round != drift.round:
            step = _name_steps(drift, drift.parameters_round or 0)
            evidence.notes.append(
                f"The parameters were compared at {step}, by when the difference may have spread."
            )

    if drift.odd_ranks:
        summary = f"the weights of {name_ranks(drift.odd_ranks)} differ from the other ranks'"
    else:
        summary = "the ranks' weights differ"
        evidence.notes.append("No majority of the ranks agrees, so none is named.")
    if drift.round == 0:
        summary += " from the start"
    elif drift.step is None and drift.clean_round is None:
        summary += f" since before {_name_steps(drift, drift.round)}"
    elif drift.step is None:
        summary += f" since one of {_name_steps(drift, drift.clean_round or 0, drift.round - 1)}"

    if drift.bypassed:
        summary += ": the DDP wrapper's forward is never called"
        evidence.why = (
            "The optimizer steps, but the script never calls the DistributedDataParallel wrapper,"
            " so gradients are not averaged and each rank trains a model of its own."
        )
        evidence.fix = "Call the wrapper, as in `model(x)`, and not `model.module(x)`."
    elif drift.round == 0:
        evidence.why = "DDP copies rank 0's weights as it is built, and they changed after that."
        evidence.fix = "Load or initialise weights before wrapping the model, or on every rank."
    else:
        evidence.why = (
            "DDP averages gradients and never compares weights, so replicas stay equal only"
            " while every rank applies the same update."
        )
        evidence.fix = (
            "Look for an optimizer step, a learning rate, a clip or a write to the weights that"
            " depends on one rank's own loss or data."
        )
    finding.summary = summary
    return finding
