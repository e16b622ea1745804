"""Replicas that train on the same batches."""

import math
from collections import defaultdict

from gradaudit_auditor.correlate.facts import Facts
from gradaudit_auditor.correlate.incident import Incident, name_ranks
from gradaudit_auditor.correlate.observations import Batches
from gradaudit_auditor.correlate.patience import Patience
from gradaudit_protos.v1.ingest_pb2 import Finding

# Kernels that are not deterministic give equal batches norms that differ by less than this.
_NORM_TOLERANCE = 1e-3


def duplicate_incidents(facts: Facts, patience: Patience) -> list[Incident]:
    incidents: list[Incident] = []
    observed = sorted(facts.observations.batches.items(), key=lambda item: item[0][::-1])
    for (model, number), batches in observed:
        camps = _camps(facts, model, batches)
        ranks = sorted(rank for camp in camps for rank in camp)
        if not camps or any(not set(ranks).isdisjoint(each.origin_ranks) for each in incidents):
            continue
        # A generator may draw the same noise on all ranks, while its critic reads their own data.
        others = (each for (key, _), each in observed if key != model)
        if any(_tells_apart(each, camps[0]) for each in others):
            continue
        incidents.append(
            Incident(
                key=(model, "batches"),
                kind="duplicate_data",
                severity="warning",
                model=model,
                round=number,
                last_round=number,
                time=batches.time,
                rank=ranks[0],
                finding=_describe(facts, model, number, batches, camps),
                origin_ranks=ranks,
                held=len(facts.models) > 1 and patience.waits(batches.time, facts.settle_seconds),
            )
        )
    return incidents


def _work(facts: Facts, model: str, rank: int) -> tuple[int, ...]:
    """Equal on ranks that do the same work. The stages and parts of a replica share its batch."""
    topology = facts.topology(model, rank)
    return (topology.part, *topology.stages)


def _camps(facts: Facts, model: str, batches: Batches) -> list[list[int]]:
    """Ranks with equal inputs. Gradients that differ with no chance at play mean other labels."""
    holders: dict[object, list[tuple[int, float | None]]] = defaultdict(list)
    for rank, value, norm in batches.digests:
        holders[value, _work(facts, model, rank)].append((rank, norm))
    camps = []
    for camp in holders.values():
        norms = [norm for _, norm in camp if norm is not None and math.isfinite(norm)] or [0.0]
        if len(camp) > 1 and math.isclose(min(norms), max(norms), rel_tol=_NORM_TOLERANCE):
            camps.append([rank for rank, _ in camp])
    return camps


def _tells_apart(batches: Batches, camp: list[int]) -> bool:
    values = {rank: value for rank, value, _ in batches.digests}
    known = [values[rank] for rank in camp if rank in values]
    return len(set(known)) > 1 or (batches.complete and not batches.digests)


def _describe(
    facts: Facts, model: str, number: int, batches: Batches, camps: list[list[int]]
) -> Finding:
    finding = Finding(summary=f"{name_ranks(camps[0])} train on the same batches")
    evidence, work = finding.evidence, _work(facts, model, camps[0][0])
    size = sum(_work(facts, model, rank) == work for rank in facts.group(model))
    if len(camps) > 1:
        finding.summary += f", and so do {name_ranks(camps[1])}"
    if number == 0:
        finding.MergeFrom(Finding(step=batches.step, global_step=batches.global_step))
    else:
        step = batches.step if batches.global_step is None else batches.global_step
        evidence.notes.append(f"It began no later than step {step}. Not every step is compared.")
    useful = size - sum(len(camp) - 1 for camp in camps if _work(facts, model, camp[0]) == work)
    evidence.why = (
        "The model got equal inputs on these ranks, in several steps in a row. Averaging equal"
        f" gradients adds nothing, so {size} ranks do the work of {useful}."
    )
    evidence.fix = (
        "Give the loader a `DistributedSampler`, shard an iterable data set by `dist.get_rank()`,"
        " or add the rank to the seed of generated data."
    )
    if size < len(facts.group(model)):
        evidence.fix = "Shard the data, or seed it, by the rank in the mesh's data dimension."
    elif useful > 1:
        evidence.fix = (
            "Shard the data by the global rank, `dist.get_rank()`, and the world's size. A local"
            " rank repeats on every node."
        )
    return finding
