"""Writing a capsule. `docs/confirming.md` describes the format."""

import contextlib
import linecache
import sys
import threading
import time
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit import sites
from gradaudit.capsule import frozen
from gradaudit.capsule.code.record import checksum_of, describe_code
from gradaudit.capsule.code.variables import plain_variables, script_variables
from gradaudit.capsule.encoding import Encoder
from gradaudit.capsule.folder import CapsuleFolder, Label, fault_of
from gradaudit.capsule.peers import place_in_the_world
from gradaudit.capsule.retention import choose_removals
from gradaudit.deadline import Deadline, ReplayStopped
from gradaudit.detectors.base.context import Context
from gradaudit.diagnose.origins.search import Diagnosis
from gradaudit.diagnose.origins.step import Step
from gradaudit.guard import guard
from gradaudit.model.backend import Backend
from gradaudit.model.shards import fit_whole
from gradaudit.record.entries import MODEL, Entry
from gradaudit.run_dir.files import atomic_file
from gradaudit.run_dir.job_record import main_script
from gradaudit_protos.v1.ingest_pb2 import Finding, Rank

FORMAT = 1
# That of a capsule whose frozen weights lie in another, which release 0.1 would misread.
BORROWING_FORMAT = 2
# A process that has saved this many saves only the first of a new fault, up to the second bound.
_MAX_RECURRING, _MAX_IN_ALL = 4, 16


def publish_with_capsule(
    context: Context,
    finding: Finding,
    step: Step,
    diagnosis: Diagnosis,
    deadline: Deadline,
    hold_seconds: float | None = None,
) -> None:
    """The cause goes out first, since the weights can take seconds to write."""
    context.findings.annotate(finding)
    context.reporter.publish(finding, hold_seconds=hold_seconds)
    folder = CapsuleFolder(context.options.dir)
    limit = min(context.options.capsule_mb, context.options.capsules_total_mb) << 20
    label, room = _label(context.reporter.rank, finding), context.options.capsules_total_mb << 20
    recurs = not label.fault or label.fault in context.capsules.values()
    if not limit or len(context.capsules) >= (_MAX_RECURRING if recurs else _MAX_IN_ALL):
        return
    contents = guard(_contents, finding, step, diagnosis, limit)
    if contents is None:
        return
    context.capsules[finding.id] = label.fault
    if problem := _write(folder, finding.id, contents, label, room, deadline):
        finding.evidence.notes.append(sites.printable(f"No capsule was saved: {problem}."))
    else:
        finding.evidence.capsule = sites.printable(str(folder.path(finding.id)))
    context.reporter.publish(finding, hold_seconds=hold_seconds)


def discard(context: Context, finding: Finding) -> None:
    if finding.evidence.capsule:
        context.capsules.pop(finding.id, None)
        folder = CapsuleFolder(context.options.dir)
        with contextlib.suppress(OSError):
            lent = folder.label(finding.id).frozen and any(
                each.label.borrows_from == finding.id for each in folder.stored()
            )
            if not lent:
                folder.remove(finding.id, "since the value did not matter")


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
    finding: Finding, step: Step, diagnosis: Diagnosis, limit: int
) -> dict[str, Any] | None:
    origin = diagnosis.origin
    operation = whole = None
    if origin is not None and origin.call is not None:
        encoder = Encoder({})
        op, args, kwargs = origin.call
        operation = _part(encoder, op=op.name(), arguments=encoder.encode((args, kwargs)))
        limit -= encoder.tensor_bytes
        if limit < 0:
            return None
    whole = _encode_step(step, limit) if step.model.fits_in_a_capsule else None
    if whole is None and operation is None:
        return None
    return {
        "format": FORMAT,
        "torch": str(torch.__version__),
        "script": main_script(),
        "device": step.device.type,
        "step_number": finding.step,
        "global_step": finding.global_step if finding.HasField("global_step") else None,
        "summary": finding.summary,
        "place_in_the_world": place_in_the_world(),
        "verdict": finding.verdict,
        "code": guard(describe_code, origin.place.stack if origin else (), _files_of(step)),
        "variables": guard(_encode_variables, step),
        "spike": tuple(step.spiked) if step.spiked else None,
        "step": whole,
        "operation": operation,
    }


def _files_of(step: Step) -> set[str]:
    """Those of the loop, the loss and the modules."""
    kinds = {type(module) for model in step.models for module in model.network.modules()}
    files = {getattr(sys.modules.get(kind.__module__), "__file__", None) or "" for kind in kinds}
    return files | {line.file for entry in step.entries for line in entry.stack}


def _encode_variables(step: Step) -> dict[str, Any]:
    encoder = Encoder({})
    return _part(encoder, values=encoder.encode(plain_variables(_variables_of(step))))


def _variables_of(step: Step) -> dict[str, Any]:
    return script_variables({entry.inside.name for entry in step.entries if entry.inside})


def _encode_models_by_name(encoder: Encoder, step: Step) -> Any:
    """The script's variables that are modules or weights of the step, which its loss may read."""
    variables = _variables_of(step).items()
    named = {name: each for name, each in variables if isinstance(each, nn.Module | nn.Parameter)}
    return encoder.encode({name: each for name, each in named.items() if encoder.has(each)})


def _encode_step(step: Step, limit: int) -> dict[str, Any] | None:
    """Without the weights, if they exceed the limit: the batch and the random state remain."""
    used = {model.backend for entry in step.entries for model in entry.models} | {step.model}
    models = [model for model in step.models if model in used]
    whole = _whole_weights(models)
    for with_weights in (False,) if whole is None else (True, False):
        encoder = Encoder(whole or {})
        entries = [_encode_entry(encoder, each, models, with_weights) for each in step.entries]
        part = _part(
            encoder,
            models=[_first_root(encoder, each) for each in models] if with_weights else None,
            networks=[_network(encoder, each) for each in models] if with_weights else None,
            variables=guard(_encode_models_by_name, encoder, step) if with_weights else None,
            model=models.index(step.model),
            entries=entries,
            loss=encoder.encode(step.loss),
            raised=step.raised,
        )
        if encoder.tensor_bytes <= limit:
            return part
    return None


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


def _first_root(encoder: Encoder, model: Backend) -> Any:
    """All that the first release reads of a model."""
    return encoder.encode(next(iter(model.network.roots), None))


def _network(encoder: Encoder, model: Backend) -> Any:
    network = model.network
    return encoder.encode((network.roots, list(network.parameters.values()), model.wrapper_name))


def _encode_entry(
    encoder: Encoder, entry: Entry, models: list[Any], with_weights: bool
) -> dict[str, Any]:
    encode = encoder.encode
    line = sites.user_line(entry.stack)
    inside = entry.inside
    target = entry.target if with_weights else None
    return {
        "kind": entry.kind,
        "target": models.index(entry.target) if entry.kind == MODEL else encode(target),
        "call": encode((entry.args, entry.kwargs)),
        "inputs": encode(list(entry.inputs)),
        "outputs": encode(list(entry.outputs)),
        "stack": encode([tuple(each) for each in entry.stack]),
        "source": linecache.getline(line.file, line.number).strip() if line else "",
        "grad_enabled": entry.grad_enabled,
        "autocast": encode(dict(entry.autocast or {})),
        "random": encode(entry.random and tuple(entry.random.decoded())),
        "generator_state": encode(entry.generator_state),
        "buffers": encode([(b.module, b.name, b.value) for b in entry.buffers if with_weights]),
        "attributes": encode([tuple(each) for each in entry.attributes if with_weights]),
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
        "frozen": encoder.frozen,
        "objects": encoder.objects,
        "slots": encoder.slots,
        **fields,
    }


def _write(
    folder: CapsuleFolder,
    name: str,
    contents: dict[str, Any],
    label: Label,
    room: int,
    deadline: Deadline,
) -> str:
    """Return why it failed. A thread does the writing, so that a stuck disk cannot hold the job."""
    outcome = ["the disk did not finish before the deadline"]
    late = threading.Event()

    def write() -> None:
        try:
            folder.make()
            digest = contents["frozen_digest"] = frozen.frozen_digest(contents["step"])
            with frozen.holder_of(folder, label.run_id, digest) as holder:
                if holder:
                    contents.update(format=BORROWING_FORMAT, borrows_from=holder)
                    frozen.leave_out(contents["step"])
                written = replace(label, written_in=folder.capsules.stat().st_ino)
                folder.write_label(name, replace(written, frozen=digest, borrows_from=holder))
                with atomic_file(folder.path(name)) as file:
                    torch.save(contents, file)
                    if late.is_set():  # Training has gone on, and changed the weights.
                        raise TimeoutError
            outcome[0] = ""
            _make_room(folder, name, room)
        except (OSError, RuntimeError) as error:
            outcome[0] = outcome[0] and str(error)

    writer = threading.Thread(target=guard, args=(write,), name="gradaudit-capsule", daemon=True)
    writer.start()
    writer.join(max(0.0, deadline.left))
    late.set()
    return outcome[0]


def _make_room(folder: CapsuleFolder, newest: str, room: int) -> None:
    for capsule, reason in choose_removals(folder.stored(), newest, room, time.time()):
        with contextlib.suppress(PermissionError):  # It is another user's.
            folder.remove(capsule.name, reason)
    folder.forget_old_removals()
