"""Writing a capsule. `docs/replay.md` describes the format."""

import contextlib
import linecache
import os
import sys
import threading
import zlib
from pathlib import Path
from typing import Any

import torch

from gradaudit import sites
from gradaudit.capsule.encoding import Encoder
from gradaudit.detecting.context import Context
from gradaudit.files import atomic_file
from gradaudit.guard import guard
from gradaudit.host.deadline import Deadline
from gradaudit.origins.search import Diagnosis
from gradaudit.origins.step import Step
from gradaudit.watch.backend import Backend
from gradaudit.watch.tape import MODEL, Entry
from gradaudit_protos.v1.ingest_pb2 import Finding

FORMAT = 1
MAX_CAPSULES = 10
_MAX_PER_PROCESS = 4


def publish_with_capsule(
    context: Context,
    finding: Finding,
    step: Step,
    diagnosis: Diagnosis,
    deadline: Deadline,
    hold_seconds: float | None = None,
) -> None:
    """The cause goes out first, since the weights can take seconds to write."""
    context.reporter.publish(finding, hold_seconds=hold_seconds)
    folder = context.options.dir / "capsules"
    limit = context.options.capsule_mb << 20
    if not limit or context.capsules >= _MAX_PER_PROCESS:
        return
    contents = guard(_contents, finding, step, diagnosis, limit)
    if contents is None:
        return
    context.capsules += 1
    path = folder / f"{finding.id}.capsule"
    if problem := _write(path, contents, deadline):
        finding.evidence.notes.append(sites.printable(f"No capsule was saved: {problem}."))
    else:
        finding.evidence.capsule = sites.printable(str(path))
    context.reporter.publish(finding, hold_seconds=hold_seconds)


def discard(context: Context, finding: Finding) -> None:
    if finding.evidence.capsule:
        context.capsules -= 1
        with contextlib.suppress(OSError):
            os.unlink(finding.evidence.capsule)


def source_digest(file: str | Path) -> int:
    try:
        return zlib.crc32(Path(file).read_bytes())
    except OSError:
        return 0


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
    whole = _encode_step(step, limit)
    if whole is None and operation is None:
        return None
    return {
        "format": FORMAT,
        "torch": str(torch.__version__),
        "script": os.path.abspath(getattr(sys.modules["__main__"], "__file__", None) or ""),
        "device": step.device.type,
        "step_number": finding.step,
        "summary": finding.summary,
        "step": whole,
        "operation": operation,
    }


def _encode_step(step: Step, limit: int) -> dict[str, Any] | None:
    """Without the weights, if they exceed the limit: the batch and the random state remain."""
    used = {model.backend for entry in step.entries for model in entry.models} | {step.model}
    models = [model for model in step.models if model in used]
    for with_weights in (True, False):
        encoder = Encoder(step.whole_weights)
        entries = [_encode_entry(encoder, each, models, with_weights) for each in step.entries]
        part = _part(
            encoder,
            models=[_first_root(encoder, each) for each in models] if with_weights else None,
            networks=[_network(encoder, each) for each in models] if with_weights else None,
            model=models.index(step.model),
            entries=entries,
            loss=encoder.encode(step.loss),
            raised=step.raised,
        )
        if encoder.tensor_bytes <= limit:
            return part
    return None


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
        "inputs": encode(entry.inputs),
        "outputs": encode(entry.outputs),
        "stack": encode([tuple(each) for each in entry.stack]),
        "source": linecache.getline(line.file, line.number).strip() if line else "",
        "grad_enabled": entry.grad_enabled,
        "autocast": encode(entry.autocast),
        "random": encode(entry.random and tuple(entry.random)),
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
            "digest": source_digest(inside.file),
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
        "objects": encoder.objects,
        "slots": encoder.slots,
        **fields,
    }


def _write(path: Path, contents: dict[str, Any], deadline: Deadline) -> str:
    """Return why it failed. A thread does the writing, so that a stuck disk cannot hold the job."""
    outcome = ["the disk did not finish before the deadline"]
    late = threading.Event()

    def write() -> None:
        try:
            with atomic_file(path) as file:
                torch.save(contents, file)
                if late.is_set():  # Training has gone on, and changed the weights.
                    raise TimeoutError
            outcome[0] = ""
            _remove_oldest(path.parent)
        except (OSError, RuntimeError) as error:
            outcome[0] = outcome[0] and str(error)

    writer = threading.Thread(target=guard, args=(write,), name="gradaudit-capsule", daemon=True)
    writer.start()
    writer.join(max(0.0, deadline.left))
    late.set()
    return outcome[0]


def _remove_oldest(folder: Path) -> None:
    capsules = sorted(folder.glob("*.capsule"), key=lambda each: each.stat().st_mtime)
    for path in capsules[:-MAX_CAPSULES]:
        path.unlink(missing_ok=True)
