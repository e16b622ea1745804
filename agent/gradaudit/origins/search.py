"""Finding the operation behind a non-finite gradient or loss, and judging how sure that is."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradaudit import sites
from gradaudit.detecting.context import name_parameters, set_place
from gradaudit.host.deadline import Deadline
from gradaudit.origins import hints
from gradaudit.origins.taint import Origin, Signature, Taint, TaintTracer
from gradaudit.replay.rerun import Replay, Replayable
from gradaudit.sites import printable
from gradaudit.torch_internals.compiler import has_compiled
from gradaudit.values import is_finite
from gradaudit.watch.tape import BACKWARD, MODEL, SCALE, Entry, ExternalTensor, Slot
from gradaudit_protos.v1.ingest_pb2 import Finding

_MAX_CANDIDATES = 4


@dataclass(slots=True)
class Step:
    """What to replay. Without a `loss`, the model's gradients are what is traced."""

    entries: Sequence[Entry]
    model: Replayable
    models: Sequence[Replayable]
    device: torch.device
    loss: Slot | None = None
    # The last entry is a forward that raised, perhaps at the sight of a NaN.
    raised: bool = False
    whole_weights: Mapping[int, Tensor] = field(default_factory=dict)
    # Reasons why a clean replay would prove nothing.
    doubts: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Diagnosis:
    verdict: str = "inconclusive"
    origin: Origin | None = None
    path: tuple[str, ...] = ()
    parameters: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The replay ran to its end, and everything was finite.
    clean: bool = False
    met_collective: bool = False
    loss_is_finite: bool = False
    micro_batch: int | None = None
    batch_size: int | None = None


@dataclass(slots=True)
class Trace:
    replay: Replay
    tracer: TaintTracer
    taint: Taint = field(default_factory=dict)
    parameters: list[str] = field(default_factory=list)
    loss_taint: Taint = field(default_factory=dict)


def diagnose(
    step: Step,
    deadline: Deadline,
    *,
    judge_clean: bool = True,
) -> Diagnosis:
    diagnosis = Diagnosis(batch_size=_batch_size(step.entries))
    givens = [
        slot for entry in step.entries for slot in entry.inputs if isinstance(slot, ExternalTensor)
    ]
    if any(given.overwritten for given in givens):
        diagnosis.notes.append("The loop overwrote an input too large to copy, so no replay ran.")
        return diagnosis
    first = trace(step, deadline)
    diagnosis.met_collective = first.tracer.met_collective
    if first.taint:
        _blame(diagnosis, step, deadline, first)
    elif first.replay.failure:
        diagnosis.notes.append(f"The replay of the step stopped: {first.replay.failure}.")
    else:
        diagnosis.clean = True
        if judge_clean:
            _judge_clean(diagnosis, step, deadline, first, givens)
    return diagnosis


def trace(
    step: Step,
    deadline: Deadline,
    healed: Collection[Signature] = (),
    on_origin: Callable[[Origin], None] | None = None,
) -> Trace:
    tracer = TaintTracer(deadline, healed)
    tracer.on_origin = on_origin
    replay = Replay(step.entries, step.models, step.device, deadline, tracer, step.whole_weights)
    result = Trace(replay, tracer)

    def found(name: str, gradient: Tensor) -> None:
        result.parameters.append(name)
        for origin, path in tracer.taint_of(gradient).items():
            result.taint.setdefault(origin, (*path, name))

    def look_at_loss() -> None:
        loss = replay.values.get(step.loss) if step.loss else None
        if loss is not None and not is_finite(loss):
            result.taint = {
                origin: (*path, "loss") for origin, path in tracer.taint_of(loss).items()
            }
        elif step.raised and replay.error is not None:
            result.taint = dict(tracer.last_inspected)

    def note_loss(loss: Tensor) -> None:
        result.loss_taint = {} if is_finite(loss) else dict(tracer.taint_of(loss))

    replay.on_loss = note_loss
    replay.watch_gradients(step.model, found)
    replay.run([step.loss] if step.loss else [], look_at_loss)
    return result


def _blame(diagnosis: Diagnosis, step: Step, deadline: Deadline, first: Trace) -> None:
    diagnosis.parameters = first.parameters
    losses = _losses(step, first.replay)
    if any(math.isfinite(live) and not math.isfinite(again) for live, again in losses):
        diagnosis.notes.append(
            "The replay's loss is not finite and the step's was, so they differ."
        )
        return
    diagnosis.loss_is_finite = bool(losses) and all(math.isfinite(live) for live, _ in losses)
    accidental = [origin for origin in first.taint if not origin.deliberate]
    candidates = sorted(accidental or first.taint, key=lambda origin: origin.order)
    origin = _first_that_matters(candidates, step, deadline)
    if origin is not None and origin.phase == "backward":
        # An op that fails in forward often fails again in its derivative, on its own operands.
        for earlier in first.loss_taint:
            if (
                earlier.phase == "forward"
                and earlier.place == origin.place
                and not earlier.deliberate
            ):
                first.taint[earlier], origin = first.taint[origin], earlier
                break
    if origin is None:
        names = ", ".join(each.op or each.argument or str(each.tensor) for each in candidates[:8])
        diagnosis.notes.append(f"Several values may be behind it, from: {names}.")
    elif origin.guessed:
        diagnosis.notes.append("The replay failed on the result of a collective, which it lacks.")
    elif (
        origin.phase == "backward"
        and losses
        and not diagnosis.loss_is_finite
        and all(math.isfinite(again) for _, again in losses)
    ):
        diagnosis.notes.append(
            "The step's loss was not finite and the replay's is, so they differ."
        )
    else:
        diagnosis.origin, diagnosis.path, diagnosis.verdict = (
            origin,
            first.taint[origin],
            "reproduced",
        )
    if sum(entry.kind == BACKWARD for entry in step.entries) > 1 and first.replay.backwards:
        diagnosis.micro_batch = first.replay.backwards - 1


def _first_that_matters(candidates: list[Origin], step: Step, deadline: Deadline) -> Origin | None:
    """Storages mix values, so one that is later discarded can ride along with the real fault."""
    signatures = {origin.signature for origin in candidates}
    for origin in candidates[:_MAX_CANDIDATES]:
        if origin is candidates[-1]:
            return origin
        alone = trace(step, deadline, healed=signatures - {origin.signature})
        if any(each.signature == origin.signature for each in alone.taint):
            return origin
        if alone.replay.failure:
            return None
    return None


def _judge_clean(
    diagnosis: Diagnosis, step: Step, deadline: Deadline, first: Trace, givens: list[ExternalTensor]
) -> None:
    """`not_reproduced` counts against a host, so any other explanation comes first."""
    doubts = list(step.doubts)
    if first.tracer.met_collective:
        doubts.append("the step has a collective, through which the value may have come")
    if first.tracer.used_own_generator:
        doubts.append("the model draws from a generator of its own")
    if first.tracer.wrote_outside:
        doubts.append("the step writes into tensors that are not on record")
    if first.replay.changed_counters:
        doubts.append(f"the forward changes {first.replay.changed_counters[0]}")
    if any(given.has_history for given in givens):
        doubts.append("part of the graph was built outside the recorded step")
    if any(
        math.isfinite(live) and not math.isclose(live, again, rel_tol=0.02, abs_tol=1e-6)
        for live, again in _losses(step, first.replay)
    ):
        doubts.append("its loss differs from the step's")
    if not doubts:
        bad: list[str] = []
        again = Replay(step.entries, step.models, step.device, deadline, None, step.whole_weights)
        again.watch_gradients(step.model, lambda name, _gradient: bad.append(name))
        again.run()
        if again.failure:
            doubts.append(f"a second replay stopped: {again.failure}")
        elif not bad:
            diagnosis.verdict = "not_reproduced"
        elif has_compiled():
            diagnosis.verdict, diagnosis.parameters = "compiled_only", bad
        else:
            doubts.append("it recurs when no tracer watches")
    if doubts:
        diagnosis.notes.append(f"The replay was finite, but {'; and '.join(doubts)}.")


def _losses(step: Step, replay: Replay) -> list[tuple[float, float]]:
    """Each loss in the step and in the replay, before any scaling."""
    kind = SCALE if any(entry.kind == SCALE for entry in step.entries) else BACKWARD
    return [
        (float(entry.loss), float(again))
        for entry, again in replay.losses.items()
        if entry.kind == kind and entry.loss is not None
    ]


def _batch_size(entries: Sequence[Entry]) -> int | None:
    """The first dimension, if all of the model's inputs agree on it."""
    inputs = (slot for entry in entries if entry.kind == MODEL for slot in entry.inputs)
    sizes = {
        len(slot.value) for slot in inputs if isinstance(slot, ExternalTensor) and slot.value.ndim
    }
    return sizes.pop() if len(sizes) == 1 else None


def write_into(finding: Finding, diagnosis: Diagnosis) -> None:
    evidence, origin = finding.evidence, diagnosis.origin
    finding.diagnosing = False
    finding.verdict = diagnosis.verdict
    evidence.notes.extend(map(printable, diagnosis.notes))
    if diagnosis.micro_batch is not None:
        evidence.micro_batch = diagnosis.micro_batch
    if diagnosis.verdict == "not_reproduced":
        finding.summary = "a non-finite gradient did not recur when the step ran again"
        evidence.why = "The same data, weights and kernels gave finite values the second time."
        evidence.fix = "Suspect a transient fault on this host or device. See `gradaudit hosts`."
    elif diagnosis.verdict == "compiled_only":
        finding.summary = "the gradient is not finite when compiled, and finite in eager mode"
        evidence.fix = "Run this part without `torch.compile`, and report it to PyTorch."
    if origin is None:
        return
    if diagnosis.parameters:
        name_parameters(finding, diagnosis.parameters)
    hint = hints.explain(origin, loss_is_finite=diagnosis.loss_is_finite)
    finding.summary, evidence.why, evidence.fix = map(printable, hint)
    for name, value in (("phase", origin.phase), ("op", origin.op), ("tensor", origin.tensor)):
        if value:
            setattr(finding.cause, name, printable(value))
    set_place(finding, origin.place)
    if origin.inside:
        where = "It was made at" if origin.phase else "It was first used at"
        evidence.notes.append(printable(f"{where} {sites.short(sites.user_line(origin.inside))}."))
    evidence.operands.extend(origin.operands)
    evidence.argument = printable(origin.argument)
    evidence.path.extend(map(printable, [origin.op or origin.tensor or "input", *diagnosis.path]))
    if len(evidence.path) > 1 and evidence.path[0] == evidence.path[1]:
        del evidence.path[0]
    shape = origin.output.shape if origin.output else ()
    if shape and (shape[0] == diagnosis.batch_size) and origin.phase != "weights":
        evidence.samples.extend(origin.rows)
    elif origin.rows:
        rows = ", ".join(map(str, origin.rows))
        evidence.notes.append(f"In the tensor's first dimension it lies at {rows}.")
