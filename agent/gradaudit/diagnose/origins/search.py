"""Finding the operation behind a non-finite gradient or loss, and judging how sure that is."""

import dataclasses
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradaudit import sites
from gradaudit.deadline import Deadline
from gradaudit.diagnose.origins import smaller
from gradaudit.diagnose.origins.earlier import Walk
from gradaudit.diagnose.origins.finite_replay import judge_finite_replay, limit_passed
from gradaudit.diagnose.origins.origin import Origin, Signature, Taint
from gradaudit.diagnose.origins.samples import samples_of
from gradaudit.diagnose.origins.step import Step
from gradaudit.diagnose.origins.taint import TaintTracer
from gradaudit.diagnose.origins.trials import changed
from gradaudit.diagnose.replay.rerun import Replay
from gradaudit.record.entries import BACKWARD
from gradaudit.record.log import Log
from gradaudit.record.phases import ALWAYS_RECORDED
from gradaudit.record.slots import COPIED_BYTES
from gradaudit.tensors.values import is_finite

_MAX_CANDIDATES = 4
_TOO_LONG = (
    f"the script ran more than the {ALWAYS_RECORDED} operations between two steps that are always"
    " recorded. The next steps are recorded whole"
)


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
    # No operation computed it, and it is not known which input held it.
    from_data: bool = False
    loss_is_finite: bool = False
    micro_batch: int | None = None
    # The positions in the batch that the origin lies at, where that can be told.
    samples: list[int] = field(default_factory=list)


@dataclass(slots=True)
class Trace:
    replay: Replay
    tracer: TaintTracer
    taint: Taint = field(default_factory=dict)
    parameters: list[str] = field(default_factory=list)
    loss_taint: Taint = field(default_factory=dict)
    # For each origin, the number of the first backward in which it reached a gradient.
    backwards: dict[Origin, int] = field(default_factory=dict)

    def is_out_of_memory(self) -> bool:
        return isinstance(self.replay.error, torch.OutOfMemoryError) and not self.taint


def diagnose(
    step: Step,
    deadline: Deadline,
    *,
    judge_clean: bool = True,
) -> Diagnosis:
    diagnosis = Diagnosis()
    if any(each.overwritten for each in step.external_tensors):
        diagnosis.notes.append(
            f"The loop overwrote an input beyond the {COPIED_BYTES >> 20} MB that are copied in"
            " each step, so no replay ran."
        )
        return diagnosis
    first = trace(step, deadline)
    if first.is_out_of_memory():
        step = smaller.offloading(step)
        first = trace(step, deadline)
    if first.is_out_of_memory() and (in_a_part := _diagnose_in_parts(step, deadline)):
        return in_a_part
    diagnosis.met_collective = first.tracer.met_collective
    first.taint = first.taint or dict(first.tracer.sent)
    if first.taint:
        _blame(diagnosis, step, deadline, first)
    elif first.replay.failure:
        diagnosis.notes.append(f"The replay of the step stopped: {first.replay.failure}.")
    else:
        diagnosis.clean = True
        if judge_clean:
            verdict = judge_finite_replay(step, deadline, first.replay, first.tracer)
            diagnosis.verdict, diagnosis.parameters, diagnosis.notes = verdict
    if diagnosis.verdict == "inconclusive" and (limit := limit_passed(step)):
        diagnosis.notes.append(f"The record of the step is cut short: {limit}.")
    return diagnosis


def _diagnose_in_parts(step: Step, deadline: Deadline) -> Diagnosis | None:
    """With a few samples at a time."""
    for parts in smaller.divisions(rows := smaller.rows_of(step)):
        for part in parts:
            with changed(smaller.only(step, rows, part)):
                if (found := trace(step, deadline)).is_out_of_memory():
                    break
                if found.replay.failure:
                    return None
                diagnosis = Diagnosis()
                if found.taint:
                    _blame(diagnosis, step, deadline, found)
            if diagnosis.origin and smaller.lies_within_samples(diagnosis.origin, part):
                diagnosis.samples = [part[each] for each in diagnosis.samples]
                diagnosis.origin.positions = []
                diagnosis.notes.append(f"For want of memory it ran {len(part)} samples at a time.")
                return diagnosis
        else:
            return None
    return None


def trace(
    step: Step,
    deadline: Deadline,
    healed: Collection[Signature] = (),
    on_origin: Callable[[Origin], None] | None = None,
    *,
    peers_differ: bool = False,
) -> Trace:
    tracer = TaintTracer(deadline, healed)
    tracer.on_origin, tracer.peers_differ = on_origin, peers_differ
    replay = step.replay(deadline, tracer)
    result = Trace(replay, tracer)

    def found(name: str, gradient: Tensor) -> None:
        if name in step.model.network.parameters and name not in result.parameters:
            result.parameters.append(name)
        taint = tracer.taint_of(gradient)
        if any(origin.received for origin in taint):  # What a stage sent on has come back.
            for root in replay.roots if step.model.receives_activations else ():
                taint = taint if is_finite(root) else tracer.taint_of(root) | taint
        for origin, path in taint.items():
            result.taint.setdefault(origin, (*path, name))
            result.backwards.setdefault(origin, replay.backwards)

    def look_at_loss() -> None:
        loss = replay.values.get(step.loss) if step.loss else None
        if loss is not None and not is_finite(loss):
            end = step.bad_parameters[0] if step.bad_parameters else "loss"
            result.taint = {origin: (*path, end) for origin, path in tracer.taint_of(loss).items()}
        elif step.raised and replay.error is not None:
            result.taint = dict(tracer.last_inspected)

    def note_loss(loss: Tensor) -> None:
        result.loss_taint = {} if is_finite(loss) else dict(tracer.taint_of(loss))

    replay.on_loss = note_loss
    replay.watch_gradients(step.model, found)
    tracer.exchange = step.exchange
    if step.exchange is not None:
        step.exchange.begin_replay()
    replay.run([step.loss] if step.loss else [], look_at_loss)
    if step.exchange is not None:
        step.exchange.leave()
    return result


def _blame(diagnosis: Diagnosis, step: Step, deadline: Deadline, first: Trace) -> None:
    diagnosis.parameters = first.parameters
    losses = step.losses(first.replay)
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
    elif origin.received:
        diagnosis.notes.append("The value came to this rank from another.")
    elif origin.guessed or (
        origin.after_guess and not _holds_for_any_peers(origin, step, deadline)
    ):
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
        diagnosis.origin, diagnosis.path = origin, first.taint[origin]
        diagnosis.verdict = "reproduced" if origin.phase else "inconclusive"
        diagnosis.samples = samples_of(origin, step)
        if origin.from_a_number:
            _follow_number(diagnosis, origin, step, deadline)
        elif step.log is not None:
            _look_earlier(diagnosis, origin, step, step.log, deadline, first.replay)
    if sum(entry.kind == BACKWARD for entry in step.entries) > 1 and first.replay.backwards:
        backward = first.backwards.get(origin or candidates[0], first.replay.backwards - 1)
        diagnosis.micro_batch = step.model.micro_batch_of(backward)


def _holds_for_any_peers(origin: Origin, step: Step, deadline: Deadline) -> bool:
    """Copies of this rank's data in place of the peers' can make a fault, as a distance of 0."""
    again = trace(step, deadline, peers_differ=True)
    return any(each.signature == origin.signature for each in again.taint)


def _follow_number(diagnosis: Diagnosis, origin: Origin, step: Step, deadline: Deadline) -> None:
    """An operation that is handed a NaN has not made it, if the script has read one earlier."""
    read = step.log and step.log.nonfinite_read
    held = (each for entry in step.entries for each in entry.attributes)
    attribute = next((name for _, name, x in held if type(x) is float and math.isnan(x)), None)
    if step.log and (recent := step.log.read_lately(step.entries[-1].number)):
        walk = Walk(step.log, step.models, step.device, deadline)
        provenance = walk.provenance_of(recent.storage, recent.moment)
        if provenance.origin is not None:
            diagnosis.origin = provenance.origin
            diagnosis.path = (*provenance.path, "item", origin.op or "", *diagnosis.path)
            return
    if read or attribute:
        used = f"{origin.op} at {sites.short(sites.user_line(origin.place.stack))}"
        source = f"the attribute {attribute} held one"
        if read and not attribute:
            source = f"{sites.short(sites.user_line(read.stack))} had read one from a tensor"
        diagnosis.origin, diagnosis.verdict = None, "inconclusive"
        diagnosis.notes.append(f"{used} was given NaN as a Python number, and {source}.")


def _look_earlier(
    diagnosis: Diagnosis,
    origin: Origin,
    step: Step,
    log: Log,
    deadline: Deadline,
    replay: Replay,
) -> None:
    """The step started from the value, or from an infinity that it took for a mask."""
    for source in [origin] if origin.op is None else origin.masks:
        storage = replay.tensors.real_storage(source.storage)
        values = math.prod(source.output.shape) if source.output else 0
        walk = Walk(log, step.models, step.device, deadline)
        provenance = walk.provenance_of(storage, source.moment, values)
        if provenance.origin is not None:
            name = source.argument or source.tensor or "a tensor"
            diagnosis.notes.append(f"It was made before the step used it, as {name}.")
            diagnosis.origin, diagnosis.verdict = provenance.origin, "reproduced"
            diagnosis.path = (*provenance.path, *diagnosis.path)
            return
        if not provenance.received and (origin.op is not None or origin.phase == "weights"):
            continue
        unrecorded = step.began_unrecorded and not log.was_delivered(storage)
        if provenance.received:
            diagnosis.origin, diagnosis.verdict, diagnosis.met_collective = (
                None,
                "inconclusive",
                True,
            )
            diagnosis.notes.append("The step started from the result of a collective.")
        elif doubt := provenance.doubt or (_TOO_LONG if unrecorded else ""):
            diagnosis.origin = dataclasses.replace(origin, phase="")
            diagnosis.verdict = "inconclusive"
            diagnosis.notes.append(f"It is not known where the value came from: {doubt}.")
            log.budget.lift()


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
