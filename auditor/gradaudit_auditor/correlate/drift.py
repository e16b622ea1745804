"""Replicas whose weights should be equal and are not."""

from gradaudit_auditor.correlate.facts import Facts
from gradaudit_auditor.correlate.incident import MAX_LISTED, Incident, name_ranks
from gradaudit_auditor.correlate.observations import DigestSample, Drift
from gradaudit_auditor.correlate.patience import Patience
from gradaudit_protos.v1.ingest_pb2 import Finding, Model


def drift_incidents(facts: Facts, patience: Patience) -> list[Incident]:
    """One for each model, however many of its shards, stages or parts have drifted."""
    observations = facts.observations
    drifts = dict(observations.drifts)
    for where, sample in observations.samples.items():
        known, sampled = drifts.get(where), _across_nodes(facts, *where, sample)
        if sampled is not None:
            drifts[where] = sampled if known is None else sampled.merged(known)
    incidents: dict[str, Incident] = {}
    for (key, number), drift in sorted(drifts.items(), key=lambda item: (item[1].round, item[0])):
        model = _as_compared(facts, key, number)
        if not _is_a_fault(drift, model):
            continue
        if (earlier := incidents.get(key)) is not None:
            if drift.round == earlier.last_round and earlier.origin_ranks:
                earlier.origin_ranks = sorted({*earlier.origin_ranks, *drift.odd_ranks})
            continue
        ranks = drift.odd_ranks or model.topology.equal_ranks or facts.members
        unsure = not drift.complete or model.topology.equal_if_shown
        incidents[key] = Incident(
            key=(key,),
            kind="replica_drift",
            severity="error",
            model=key,
            round=0 if drift.clean_round is None else drift.clean_round + 1,
            last_round=drift.round,
            time=drift.time,
            rank=min(ranks, default=0),
            finding=_describe(drift, model),
            origin_ranks=drift.odd_ranks,
            held=unsure and patience.waits(drift.time, facts.settle_seconds),
        )
    return [incidents[key] for key in sorted(incidents)]


def _as_compared(facts: Facts, key: str, number: int) -> Model:
    """The fullest description of a model by one set of equal ranks."""
    described = facts.equals_under(key, number) or [facts.models.get(key, Model())]
    return max(described, key=lambda each: len(each.parameter_names))


def _is_a_fault(drift: Drift, model: Model) -> bool:
    if model.topology.equal_if_shown:
        # Beside split parameters, one that starts out equal is a replica, and is saved as one.
        began_equal = model.topology.HasField("part") and drift.clean_round is not None
        return (drift.were_equal or began_equal) and not drift.by_design
    return not (model.custom_reduction and drift.reduced_norms_differ)


def _across_nodes(facts: Facts, model: str, first: int, sample: DigestSample) -> Drift | None:
    """Compare the digests that several nodes kept. They hold no norms, so hooks are exempt."""
    if model not in facts.models or facts.models[model].custom_reduction:
        return None
    topology = _as_compared(facts, model, first).topology
    if topology.equal_if_shown:
        return None
    group_size = len(topology.equal_ranks or facts.group(model))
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
            if drift.step not in (None, max(0, drift.round - 1)) and not step.startswith("global"):
                step = "a later step"  # A step has several rounds.
            evidence.notes.append(
                f"The parameters were compared at {step}, by when the difference may have spread."
            )

    equals = model.topology.equal_ranks
    if equals:
        evidence.notes.append(f"The same weights ought to be on {name_ranks(equals)}.")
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
    elif drift.round == 0 and model.HasField("topology"):
        evidence.why = "These ranks hold replicas, and began to train with different weights."
        evidence.fix = "Give the replicas one seed, or load the same checkpoint on each."
    elif drift.round == 0:
        evidence.why = "DDP copies rank 0's weights as it is built, and they changed after that."
        evidence.fix = "Load or initialise weights before wrapping the model, or on every rank."
    elif model.topology.HasField("part") and drift.clean_round == 0:
        evidence.why = (
            "Each rank holds this parameter whole, and updates it from the share of the gradient"
            " that its own part of the layer gives."
        )
        evidence.fix = "Sum its gradient over the tensor-parallel group before the update."
    else:
        reducer = "Training" if model.HasField("topology") else "DDP"
        evidence.why = (
            f"{reducer} averages gradients and never compares weights, so replicas stay equal only"
            " while every rank applies the same update."
        )
        evidence.fix = (
            "Look for an optimizer step, a learning rate, a clip or a write to the weights that"
            " depends on one rank's own loss or data."
        )
    finding.summary = summary
    return finding
