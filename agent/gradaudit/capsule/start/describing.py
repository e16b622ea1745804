"""Putting a capsule's `start` together."""

import dataclasses
import hashlib
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradaudit.capsule.start import arguments, code, state
from gradaudit.capsule.start.calls import Calls, latest_batches
from gradaudit.capsule.start.contents import SavedModel, Start, State
from gradaudit.capsule.start.first_step import FirstStep, other_modules, site_of
from gradaudit.capsule.start.pieces import named_modules, tensors_of
from gradaudit.deadline import Deadline, ReplayStopped
from gradaudit.detectors.base.context import Context
from gradaudit.diagnose.origins.search import Diagnosis
from gradaudit.diagnose.origins.step import Step
from gradaudit.model.audited import AuditedModel
from gradaudit.model.backend import Backend
from gradaudit.model.shards import fit_whole
from gradaudit.record.entries import BACKWARD, Entry
from gradaudit.record.phases import OPTIMIZER
from gradaudit.sites import Line
from gradaudit.torch_internals.distributed import rank_and_world_size
from gradaudit.torch_internals.tensors import local_part, storage_key
from gradaudit_protos.v1.ingest_pb2 import Finding

# A replay sets these for itself.
_OWN_OPTIONS = (
    *("auditor", "name", "run_id", "dir", "on_nonfinite", "on_spike"),
    *("stall_seconds", "diagnose_seconds", "capsule_mb", "steps"),
)


def shards_name(context: Context, model: AuditedModel) -> str:
    """The same on every rank, until the round ends."""
    key = f"{context.reporter.rank.attempt_id}/{model.key}/{model.round}"
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def describe_start(
    context: Context,
    finding: Finding,
    step: Step,
    diagnosis: Diagnosis,
    deadline: Deadline,
    *,
    peers_save: bool,
    check: str,
) -> Start | None:
    """None for a stage of a pipeline, whose script has no first step to give this one to."""
    if step.model.receives_activations:
        return None
    log, entries = context.recorder.log, step.entries
    model = next(each for each in context.models if each.backend is step.model)
    models = list(dict.fromkeys([model, *(each for entry in entries for each in entry.models)]))
    number = model.measured_step if check else finding.step
    takes_steps = bool(check and (model.rounds > 1 or model.updates.count))
    first = None if check and not takes_steps else context.first_steps.get(model)
    others = [
        *arguments.preparation(log, entries, model.key, number),
        *context.record.entries,
    ]
    if entries and not any(each.grad_enabled for each in entries):  # A rollout repeats its calls.
        earlier = (x.number for x in others if site_of(x) == site_of(entries[0]))
        start = max((each for each in earlier if each < entries[0].number), default=-1)
        others = [each for each in others if each.number > start]
    named = [each for m in context.models for each in m.network.named_tensors().values()]
    named += [each for m in context.models for each in m.all_parameters + m.network.gradients()]
    batches = []
    if not _has_a_forward(entries):  # The log drops that when its backward ends.
        batches = latest_batches()[-first.batches if first else 0 :]
    calls = Calls(entries, others, first, {storage_key(local_part(x)) for x in named}, batches)
    doubts = _doubts(finding, step, diagnosis, first)
    if takes_steps:
        doubts.append("the check takes several steps, and only the first was the job's")
    weights = _weights_before_the_step(context, models, finding, doubts)
    saved = []
    for each in models:
        stamps = _stamps(context.first_steps.get(each), number)
        held = state.describe(each.backend, each.network.roots, entries, stamps, weights, deadline)
        saved.append(_model(context, each, held, peers_save and each is model))
    audited = (module for each in models for module in each.network.modules())
    for entry, module in other_modules(entries, audited).items():
        held = state.describe(None, [module], (), _stamps(first, number), {}, deadline)
        calls.calls[entry]["state"] = held
    fault = diagnosis.origin.place.stack if diagnosis.origin else ()
    options = dataclasses.asdict(context.options)
    return Start(
        kind=finding.kind,
        check=check,
        takes_steps=takes_steps,
        time=time.time(),
        options={name: each for name, each in options.items() if name not in _OWN_OPTIONS},
        seed=torch.initial_seed(),
        ranks=rank_and_world_size()[1],
        first_global_step=first.global_step if first else model.progress.global_step,
        code=code.describe([x.stack for x in entries], fault or _stack_in(finding)),
        models=saved,
        calls=list(calls.calls.values()),
        inputs=calls.inputs,
        batches=calls.batches,
        has_forward=_has_a_forward(entries),
        has_backward=any(each.kind == BACKWARD or each.contains_backward for each in entries),
        bad_parameters=list(finding.evidence.parameters),
        loss_scale=finding.evidence.loss_scale or model.progress.loss_scale,
        rates=_rates(model, first) if finding.cause.phase == OPTIMIZER else [],
        doubts=doubts,
    )


def leave_out_weights(start: Start, reason: str) -> None:
    for model in start["models"]:
        model["shards"], model["lacks"] = "", reason
        for each in model["state"]["tensors"].values():
            if each["trained"]:
                each["value"] = None


def _stack_in(finding: Finding) -> tuple[Line, ...]:
    return tuple(Line(x.file, x.line, x.function, x.library) for x in finding.evidence.stack)


def _stamps(first: FirstStep | None, step: int) -> state.Stamps | None:
    """None if no update came before the fault, so that even the weights are the script's own."""
    return None if first is None or first.step == step else first.state


def _model(context: Context, model: AuditedModel, held: State, peers_save: bool) -> SavedModel:
    earlier = list(context.models)[: list(context.models).index(model)]
    twins = sum(_shapes(each) == _shapes(model) for each in earlier)
    apart = {n: x for n, x in held["tensors"].items() if x["value"] is None and not x["digest"]}
    saved = SavedModel(state=held, trained=_shapes(model), twins=twins, shards="", lacks="")
    if apart and not _borrow(model.backend, apart):
        if peers_save:
            saved["shards"] = shards_name(context, model)
        else:
            saved["lacks"] = "they are sharded, and the other ranks did not save their pieces"
    return saved


def _shapes(model: AuditedModel) -> dict[str, list[int]]:
    return {name: list(each.shape) for name, each in model.network.parameters.items()}


def _borrow(backend: Backend, wanted: dict[str, Any]) -> bool:
    """Take small weights whole from the peers, so that the capsule stands alone."""
    held, weights = (
        tensors_of(named_modules(backend.network.roots), backend),
        backend.sharded_weights(),
    )
    numbers = {name: number for name in wanted if (number := held[name].number) is not None}
    if len(numbers) < len(wanted) or backend.replay_group is not None:
        return False
    if not fit_whole([weights[each] for each in numbers.values()]):
        return False
    try:
        values = {name: backend.borrow(number) for name, number in numbers.items()}
    except ReplayStopped:
        return False
    for name, value in values.items():
        wanted[name]["value"] = value.detach()
    return True


def _weights_before_the_step(
    context: Context, models: Sequence[AuditedModel], finding: Finding, doubts: list[str]
) -> dict[int, Tensor]:
    """Those that an update has changed since, by the parameter's id."""
    weights = {key: x for each in models for key, x in each.backend.earlier_weights().items()}
    if finding.cause.phase != OPTIMIZER:
        return weights
    log, weights = context.recorder.log, {}
    by_storage = {storage_key(each): each for each in models[0].all_parameters}
    # The log keeps what the script's own optimizer has overwritten, up to a size.
    update = [x for x in log.context if x.phase is log.phase and log.phase.name == OPTIMIZER]
    for value in (each for entry in update for each in entry.written_operands):
        parameter, before = by_storage.pop(value.memory.key, None), value.as_it_was()
        if parameter is not None and before is not None and before.shape == parameter.shape:
            weights[id(parameter)] = before
    trained = [each for each in models[0].all_parameters if each.requires_grad]
    if len(weights) < len(trained):
        doubts.append("the job no longer had the weights from before the update")
    return weights


def _doubts(
    finding: Finding, step: Step, diagnosis: Diagnosis, first: FirstStep | None
) -> list[str]:
    late = finding.cause.phase in ("after_backward", OPTIMIZER)
    summed = len(step.model.ranks) > 1 or (first is not None and first.backwards > 1)
    reasons = {
        "the job's own replay did not reproduce the fault either": finding.verdict
        not in ("", "reproduced"),
        "the job's step took values from other ranks": diagnosis.met_collective,
        "the step's forward was no longer on record": not _has_a_forward(step.entries),
        "the job's gradient was a sum over more batches than are saved": late and summed,
    }
    return [reason for reason, holds in reasons.items() if holds]


def _has_a_forward(entries: Sequence[Entry]) -> bool:
    return any(each.models or each.module is not None for each in entries)


def _rates(model: AuditedModel, first: FirstStep | None) -> list[tuple[float, float]]:
    if first is None or (last := model.updates.last) is None or last.by_the_script:
        return []
    pairs = zip(last.rates, first.rates, strict=False)
    return [(_rate(then), _rate(at_first)) for then, at_first in pairs]


def _rate(value: object) -> float:
    return float(value) if isinstance(value, int | float | Tensor) else math.inf
