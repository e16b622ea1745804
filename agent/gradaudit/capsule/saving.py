"""Saving a faulty step as a capsule. `docs/confirming.md` describes the format."""

import contextlib
import functools
import linecache
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit import notebook, sites
from gradaudit.capsule import writing
from gradaudit.capsule.code.record import checksum_of, describe_code
from gradaudit.capsule.code.variables import captured_by, plain_variables, script_variables
from gradaudit.capsule.encoding import Encoder
from gradaudit.capsule.folder import CapsuleFolder, Label, fault_of
from gradaudit.capsule.peers import place_in_the_world
from gradaudit.capsule.start.contents import Start
from gradaudit.capsule.start.describing import describe_start, leave_out_weights, shards_name
from gradaudit.capsule.start.pieces import named_modules, tensors_of
from gradaudit.deadline import Deadline, ReplayStopped, diagnosing
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.steps import step_behind_gradient, step_of
from gradaudit.diagnose.origins.search import Diagnosis
from gradaudit.diagnose.origins.step import Step
from gradaudit.guard import guard
from gradaudit.model.audited import AuditedModel
from gradaudit.model.backend import Backend
from gradaudit.model.shards import fit_whole
from gradaudit.ranks.barrier import StoreBarrier
from gradaudit.record.entries import MODEL, Entry, needed_for
from gradaudit.record.phases import AFTER_BACKWARD, OPTIMIZER
from gradaudit.run_dir.job_record import main_script
from gradaudit_protos.v1.ingest_pb2 import ROLE_ORIGIN, Finding, Rank

# So many origins of one fault save it.
CAPSULES_PER_FAULT = 2
# A process that has saved this many saves only the first of a new fault, up to the second bound.
_MAX_RECURRING, _MAX_IN_ALL = 4, 16
# A script loads larger frozen weights faster than a capsule is written.
_MAX_FROZEN_BYTES = 32 << 20
# The kinds that a replay can judge with no script around the step.
_OF_A_STEP_ALONE = ("nonfinite", "gradient_spike")


def publish_with_capsule(
    context: Context,
    finding: Finding,
    step: Step,
    diagnosis: Diagnosis,
    deadline: Deadline,
    hold_seconds: float | None = None,
    *,
    peers_save: bool = False,
    no_step: str = "",
    check: str = "",
) -> bool:
    """Publish a finding of any kind, and then save its step, before the update.

    With `peers_save`, every rank of the model calls `save_shard` if this returns True.
    `no_step` says why only the user's script can run these entries.
    `check` names the check that has found a `wrong_gradient`.
    """
    context.findings.annotate(finding)
    context.reporter.publish(finding, hold_seconds=hold_seconds)
    options, label = context.options, _label(context.reporter.rank, finding)
    folder, limit = CapsuleFolder(options.dir), min(options.capsule_mb, options.capsules_total_mb)
    recurs = not label.fault or label.fault in context.capsules.values()
    if not limit or len(context.capsules) >= (_MAX_RECURRING if recurs else _MAX_IN_ALL):
        return False
    describe = functools.partial(describe_start, peers_save=peers_save, check=check)
    start = guard(describe, context, finding, step, diagnosis, deadline)
    start = start and _within(start, limit << 20, options.capsules_total_mb << 20, step.model)
    notes = _lacks(start, finding)
    contents = guard(_contents, finding, step, diagnosis, start, limit << 20, no_step)
    if contents is None:
        return False
    context.capsules[finding.id] = label.fault
    shards = start["models"][0]["shards"] if start else ""
    label = replace(label, shards=shards, has_its_step=bool(contents["step"] or not start))
    write = (folder, finding.id, contents, label, options.capsules_total_mb << 20)
    problem = writing.write_by(deadline, functools.partial(writing.write_capsule, *write))
    if problem is None:
        notes.append("Its capsule was still being written when training went on.")
    if problem:
        notes = [f"No capsule was saved: {problem}."]
    else:
        finding.evidence.capsule = sites.printable(str(folder.path(finding.id)))
    finding.evidence.notes.extend(map(sites.printable, notes))
    context.reporter.publish(finding, hold_seconds=hold_seconds)
    return bool(label.shards) and not problem


def publish_with_check(context: Context, finding: Finding, model: AuditedModel, check: str) -> None:
    """Save the backward that has just ended, for a `wrong_gradient`. Most ranks have the same."""
    rank = context.reporter.rank
    turn = StoreBarrier(f"{rank.attempt_id}/{model.key}/{finding.step}/{check}", 1).add("capsules")
    if turn > CAPSULES_PER_FAULT - 1 and rank.rank != min(model.backend.ranks):
        return
    if isinstance(step := step_behind_gradient(context, model, follows_a_fault=False), Step):
        deadline = Deadline(context.options.diagnose_seconds)
        with diagnosing():
            publish_with_capsule(context, finding, step, Diagnosis(), deadline, check=check)


def publish_if_born_late(context: Context, finding: Finding, model: AuditedModel) -> None:
    """Publish and save a value that was born after a finite backward. Leave any other alone."""
    log, late = context.recorder.log, (AFTER_BACKWARD, OPTIMIZER)
    if finding.cause.phase not in late or finding.role != ROLE_ORIGIN:
        return
    key = f"{context.reporter.rank.attempt_id}/{model.key}/{finding.round}/late"
    if StoreBarrier(key, 1).add("capsules") > CAPSULES_PER_FAULT:
        return
    recent = (each for each in log.context if each.number >= model.reduced_at)
    entries = [each for each in recent if each.phase and each.phase.name in late]
    _publish_outside_a_step(context, finding, model, entries, Diagnosis())


def hold_with_capsule(
    context: Context, finding: Finding, model: AuditedModel, diagnosis: Diagnosis
) -> None:
    """For a NaN that has raised, as in a rollout: save the calls from the model's latest on."""
    log, modules = context.recorder.log, set(model.network.modules())
    calls = sorted({*log.entries, *log.context}, key=lambda each: each.number)
    if starts := [at for at, each in enumerate(calls) if each.module in modules]:
        entries = needed_for(calls, calls[starts[-1] :])
        _publish_outside_a_step(context, finding, model, entries, diagnosis, math.inf)


def _publish_outside_a_step(
    context: Context,
    finding: Finding,
    model: AuditedModel,
    entries: Sequence[Entry],
    diagnosis: Diagnosis,
    hold_seconds: float | None = None,
) -> None:
    step, deadline = step_of(context, model, entries), Deadline(context.options.diagnose_seconds)
    reason = "the value was born outside the forward and backward that a capsule runs by itself"
    publish_with_capsule(context, finding, step, diagnosis, deadline, hold_seconds, no_step=reason)


def save_shard(context: Context, model: AuditedModel, deadline: Deadline) -> None:
    """Save this rank's pieces of the trained weights, before the round is finished."""
    if model.backend.topology.replica:
        return
    held = tensors_of(named_modules(model.network.roots), model.backend)
    trained = {name: x.piece for name, x in held.items() if x.tensor.requires_grad}
    pieces = writing.on_the_host({n: tuple(x) for n, x in trained.items() if x.values.numel()})
    where = (CapsuleFolder(context.options.dir), shards_name(context, model))
    write = functools.partial(writing.write_shard, *where, context.reporter.rank.rank, pieces)
    writing.write_by(deadline, write)


def _within(start: Start, limit: int, room: int, backend: Backend) -> Start | None:
    """Without the trained weights, if they exceed what a rank or what all of them may save."""
    held = tensors_of(named_modules(backend.network.roots), backend).values()
    pieces = [each.piece for each in held if each.tensor.requires_grad]
    size = writing.size_of(start)
    if start["models"][0]["shards"]:
        size += sum(each.values.nbytes for each in pieces)
    if size > limit:
        leave_out_weights(start, f"they need {size >> 20:,} MB, which exceeds --capsule-mb")
    elif (size := sum(each.whole_bytes for each in pieces)) > room:
        leave_out_weights(start, f"they need {size >> 20:,} MB, which exceeds --capsules-total-mb")
    return start if writing.size_of(start) <= limit else None


def _lacks(start: Start | None, finding: Finding) -> list[str]:
    if start is None or not (reason := start["models"][0]["lacks"]):
        return []
    way = "The job wrote no checkpoint that a replay could start from."
    if finding.HasField("checkpoint"):
        way = f"Replay it with a command that starts from {finding.checkpoint.path}."
    start["models"][0]["lacks"] += f". {way.rstrip('.')}"
    return [f"The capsule has the batch and not the weights: {reason}. {way}"]


def discard(context: Context, finding: Finding) -> None:
    if finding.evidence.capsule:
        context.capsules.pop(finding.id, None)
        with contextlib.suppress(OSError):
            CapsuleFolder(context.options.dir).remove(finding.id, "since the value did not matter")


def _label(rank: Rank, finding: Finding) -> Label:
    cause = finding.cause
    return Label(
        run_id=rank.run_id,
        run=rank.run_name,
        attempt=rank.attempt_id,
        rank=rank.rank,
        step=finding.step,
        global_step=finding.global_step if finding.HasField("global_step") else None,
        fault=fault_of(cause.phase, cause.op, cause.module, cause.site.file, cause.site.line),
    )


def _contents(
    finding: Finding,
    step: Step,
    diagnosis: Diagnosis,
    start: Start | None,
    limit: int,
    no_step: str,
) -> Any:
    """On the host, and within `limit` bytes. None if nothing fits."""
    origin = diagnosis.origin
    operation = whole = None
    if origin is not None and origin.call is not None:
        encoder = Encoder({})
        op, args, kwargs = origin.call
        operation = _part(encoder, op=op.name(), arguments=encoder.encode((args, kwargs)))
        operation = operation if writing.size_of((start, operation)) <= limit else None
    no_step = no_step or _why_no_step(finding, step)
    if not no_step and (whole := _encode_step(step)) is None:
        no_step = "the weights are sharded"
    if whole is not None and writing.size_of((start, operation, whole)) > limit:
        whole, no_step = None, "the weights exceed the capsule's size limit (--capsule-mb)"
    if start is None and whole is None and operation is None:
        return None
    stack = origin.place.stack if origin else ()
    contents = {
        "format": writing.FORMAT,
        "torch": str(torch.__version__),
        "script": main_script(),
        "device": step.device.type,
        "step_number": finding.step,
        "global_step": finding.global_step if finding.HasField("global_step") else None,
        "summary": finding.summary,
        "place_in_the_world": place_in_the_world(),
        "verdict": finding.verdict,
        "code": guard(describe_code, stack, _files_of(step)),
        "variables": whole and guard(_encode_variables, step),
        "spike": tuple(step.spiked) if step.spiked else None,
        "step": whole,
        "no_step": no_step,
        "operation": operation,
        "start": start,
    }
    return writing.on_the_host(contents)


def _why_no_step(finding: Finding, step: Step) -> str:
    """Why the step cannot be rebuilt without the script, or an empty string."""
    weights = (x for model in _models_in(step) for x in model.network.named_tensors().values())
    frozen = (each for each in weights if isinstance(each, nn.Parameter) and not each.requires_grad)
    if finding.kind not in _OF_A_STEP_ALONE:
        return f"a {finding.kind} is judged by the script's whole step"
    if notebook.is_notebook():
        return "the model is defined in a notebook"
    if not step.model.fits_in_a_capsule:
        return "the model cannot be rebuilt without its wrapper"
    if sum(each.numel() * each.element_size() for each in frozen) > _MAX_FROZEN_BYTES:
        return "the frozen weights are not stored, since the script loads them"
    return ""


def _models_in(step: Step) -> list[Backend]:
    used = {model.backend for entry in step.entries for model in entry.models} | {step.model}
    return [model for model in step.models if model in used]


def _files_of(step: Step) -> set[str]:
    """Those of the loop, the loss and the modules."""
    kinds = {type(module) for model in step.models for module in model.network.modules()}
    files = {getattr(sys.modules.get(kind.__module__), "__file__", None) or "" for kind in kinds}
    return files | {line.file for entry in step.entries for line in entry.stack}


def _encode_variables(step: Step) -> dict[str, Any]:
    encoder = Encoder({})
    return _part(encoder, values=encoder.encode(plain_variables(_variables_of(step))))


def _variables_of(step: Step) -> dict[str, Any]:
    functions = {entry.inside.name for entry in step.entries if entry.inside}
    return captured_by(map(type, step.model.network.modules())) | script_variables(functions)


def _encode_models_by_name(encoder: Encoder, step: Step) -> Any:
    """The script's variables that are modules or weights of the step, which its loss may read."""
    variables = _variables_of(step).items()
    named = {name: each for name, each in variables if isinstance(each, nn.Module | nn.Parameter)}
    return encoder.encode({name: each for name, each in named.items() if encoder.has(each)})


def _encode_step(step: Step) -> dict[str, Any] | None:
    models = _models_in(step)
    if (whole := _whole_weights(models)) is None:
        return None
    encoder = Encoder(whole)
    return _part(
        encoder,
        entries=[_encode_entry(encoder, each, models) for each in step.entries],
        networks=[_network(encoder, each) for each in models],
        variables=guard(_encode_models_by_name, encoder, step),
        model=models.index(step.model),
        loss=encoder.encode(step.loss),
        raised=step.raised,
    )


def _whole_weights(models: list[Backend]) -> dict[int, Tensor] | None:
    """In place of each shard, by its id. None if they are too large to hold, or out of reach."""
    whole: dict[int, Tensor] = {}
    for model in models:
        whole |= model.earlier_weights()
        if not fit_whole(weights := model.sharded_weights()):
            return None
        for number, weight in enumerate(weights):
            try:
                whole[id(weight.parameter)] = whole[id(weight.in_forward)] = model.borrow(number)
            except ReplayStopped:
                return None
    return whole


def _network(encoder: Encoder, model: Backend) -> Any:
    network = model.network
    return encoder.encode((network.roots, list(network.parameters.values()), model.wrapper_name))


def _encode_entry(encoder: Encoder, entry: Entry, models: list[Any]) -> dict[str, Any]:
    encode = encoder.encode
    line = sites.user_line(entry.stack)
    inside = entry.inside
    return {
        "kind": entry.kind,
        "target": models.index(entry.target) if entry.kind == MODEL else encode(entry.target),
        "call": encode((entry.args, entry.kwargs)),
        "inputs": encode(list(entry.inputs)),
        "outputs": encode(list(entry.outputs)),
        "stack": encode([tuple(each) for each in entry.stack]),
        "source": linecache.getline(line.file, line.number).strip() if line else "",
        "grad_enabled": entry.grad_enabled,
        "autocast": encode(dict(entry.autocast or {})),
        "random": encode(entry.random and tuple(entry.random.decoded())),
        "generator_state": encode(entry.generator_state),
        "buffers": encode([(b.module, b.name, b.value) for b in entry.buffers]),
        "attributes": encode([tuple(each) for each in entry.attributes]),
        "number": entry.number,
        "training": entry.training,
        "method": _redirected_method(entry),
        "contains_backward": entry.contains_backward,
        "inside": inside
        and {
            "id": id(inside),
            "file": inside.file,
            "name": inside.name,
            "digest": checksum_of(inside.file),
            "arguments": encode(inside.arguments),
        },
    }


def _redirected_method(entry: Entry) -> str | None:
    """Lightning's stand-in for `forward` holds the name of the method that it calls."""
    code = getattr(entry.forward, "__code__", None)
    cells = getattr(entry.forward, "__closure__", None) or ()
    closure = dict(zip(code.co_freevars, cells, strict=True)) if code else {}
    return str(closure["method_name"].cell_contents) if "method_name" in closure else None


def _part(encoder: Encoder, **fields: Any) -> dict[str, Any]:
    return {
        "tensors": encoder.tensors,
        "on_device": [number for number, each in enumerate(encoder.tensors) if not each.is_cpu],
        "objects": encoder.objects,
        "slots": encoder.slots,
        **fields,
    }
