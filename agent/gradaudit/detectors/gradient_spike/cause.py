"""What made a step spike. Nothing is blamed until a replay without it has shown no spike.

The control is an ordinary earlier batch on today's weights. If that spikes too, the batch is
innocent. The ranks of a mesh search together, each trial with the changes of those that have any.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from torch import Tensor

from gradaudit.deadline import Deadline, ReplayStopped
from gradaudit.detectors.gradient_spike.amplifiers import LEAST_RATIO, amplifies
from gradaudit.detectors.gradient_spike.before_the_model import find_maker
from gradaudit.detectors.gradient_spike.magnitudes import Magnitudes, Range, Traced, range_of
from gradaudit.detectors.gradient_spike.ordinary import OrdinarySteps
from gradaudit.diagnose.origins.step import Spiked, Step
from gradaudit.diagnose.origins.trials import (
    TrialFailed,
    batch_of,
    changed,
    gradient_norm,
    micro_batches,
)
from gradaudit.diagnose.replay.argument_names import argument_name
from gradaudit.record.entries import ExternalTensor
from gradaudit.sites import Place

_CANDIDATES = 3


@dataclass(slots=True)
class Cause:
    # The micro-batch that spiked, once a replay has shown it, and its norm in that replay.
    step: Step | None = None
    norm: float = 0.0
    micro_batch: int | None = None
    # A replay with a smaller norm has no spike.
    bound: float = 0.0
    # Whether the control spiked too. None if there was none.
    any_batch: bool | None = None
    # What another rank has sent is out of range, or may be.
    received: bool = False
    phase: str = ""
    op: str = ""
    place: Place = field(default_factory=Place)
    argument: str = ""
    # Names, each with its range in this step and in the control.
    ranges: list[tuple[str, Range, Range]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def find_cause(step: Step, spiked: Spiked, ordinary: OrdinarySteps, deadline: Deadline) -> Cause:
    cause, step.spiked = Cause(), spiked
    try:
        norm, usual = step.most(spiked.value), step.most(spiked.usual)
        _Search(cause, deadline).run(step, norm, usual, ordinary)
    except (TrialFailed, ReplayStopped) as failure:
        cause.notes.append(f"The search for its cause stopped: {failure}.")
        if step.exchange is not None:  # The peers may be at another turn by now.
            step.exchange.leave()
    return cause


class _Search:
    def __init__(self, cause: Cause, deadline: Deadline) -> None:
        self._cause = cause
        self._deadline = deadline

    def run(self, whole: Step, norm: float, usual: float, ordinary: OrdinarySteps) -> None:
        cause, deadline, parts = self._cause, self._deadline, micro_batches(whole)
        model = whole.model
        if not parts or any(each.overwritten for each in whole.external_tensors):
            raise TrialFailed("the step is not on record as it ran")
        norms = [gradient_norm(each, deadline) for each in parts]
        largest = max(norms)
        # The step's norm may be that of an average, where a hook of the script's reduces.
        averaged = len(model.ranks) if model.values_cross_ranks else 1
        pieces = 1 if model.judged_norm is None else math.sqrt(averaged)
        if not norm / (1 + len(parts)) / pieces < largest < 2 * norm * averaged:
            raise TrialFailed(f"a replay gave {largest:.3g}, unlike the step")
        worst = norms.index(largest)
        micro_batch = model.micro_batch_of(worst)
        cause.micro_batch = micro_batch if len(parts) > 1 else None
        # It may have come from another of this rank's stages, by way of other ranks.
        stages = [at for at in range(len(parts)) if model.micro_batch_of(at) == micro_batch]
        for at in sorted(stages, key=lambda each: each != worst):
            if at == worst or (cause.received and norms[at] > LEAST_RATIO * usual):
                self._search(parts[at], norms[at], usual, len(parts), ordinary)

    def _search(
        self, step: Step, largest: float, usual: float, parts: int, ordinary: OrdinarySteps
    ) -> None:
        """`step` is one of so many `parts`, and has the norm `largest`."""
        cause, deadline = self._cause, self._deadline
        cause.step, cause.norm, cause.bound = step, largest, math.sqrt(largest * usual)
        cause.received = step.model.receives_activations or step.exchange is not None
        batch, control = batch_of(step.entries), ordinary.batch_for(step.entries)
        if control is None or len(control) != len(batch):
            raise TrialFailed("no ordinary batch is on record for these lines")
        others, before = dict(zip(batch, control, strict=True)), Magnitudes(deadline)
        control_norm = gradient_norm(step, deadline, others, before)
        cause.any_batch = not control_norm < min(cause.bound, 10 * usual)
        if cause.any_batch:
            cause.received = False
            cause.notes.append(f"An earlier, ordinary batch now gives {control_norm:.3g}.")
            return
        ratio = largest / max(control_norm, usual / parts)
        if any(each.has_history and each.source is None for each in batch):
            raise TrialFailed("part of the graph was built outside the recorded step")
        if step.model.receives_activations:
            self._blame_in_a_stage(step, others, before, ratio)
        else:
            self._blame(step, others, before, ratio)
            cause.received &= not cause.phase

    def _blame_in_a_stage(
        self, step: Step, others: dict[ExternalTensor, Tensor], before: Magnitudes, ratio: float
    ) -> None:
        """A large gradient may be the echo of what this stage has sent, so it is set aside."""
        cause, far = self._cause, _far_inputs(others, ratio)
        received = [slot for slot in far if step.model.was_received(slot.storage)]
        gradients = {slot: others[slot] for slot in received if slot in step.entries[-1].inputs}
        if step.most(len(gradients) < len(received)):
            return
        with changed(gradients):
            if step.most(len(gradients)) and gradient_norm(step, self._deadline) < cause.bound:
                self._blame_what_was_sent(step, others, before, ratio)
            else:
                self._blame(step, others, before, ratio)
        cause.received = not (cause.op or cause.argument)

    def _blame_what_was_sent(
        self, step: Step, others: dict[ExternalTensor, Tensor], before: Magnitudes, ratio: float
    ) -> None:
        """Trials are judged by the stage's outputs, where those alone are out of range."""
        cause, sent = self._cause, replace(step, spiked=Spiked(0.0, 0.0, is_loss=True))
        now, usual = (gradient_norm(sent, self._deadline, each) for each in ({}, others))
        if now > _least_ratio(ratio) * usual > 0:
            bound, cause.bound = cause.bound, math.sqrt(now * usual)
            self._blame(sent, others, before, now / usual)
            cause.bound = bound

    def _blame(
        self, step: Step, others: dict[ExternalTensor, Tensor], before: Magnitudes, ratio: float
    ) -> None:
        if not self._blame_input(step, others, ratio):
            self._blame_operation(step, before, ratio)

    def _blame_input(self, step: Step, others: dict[ExternalTensor, Tensor], ratio: float) -> bool:
        far = _far_inputs(others, ratio)
        cut = {s: s.value.clamp(usual.low, usual.high) for s, (_, usual) in far.items()}
        tame = {s: others[s] if others[s].shape == s.value.shape else cut[s] for s in far}
        cause = self._cause
        if not step.most(len(far)) or not gradient_norm(step, self._deadline, tame) < cause.bound:
            return False
        for slot, (now, usual) in far.items():
            entry = next(each for each in step.entries if slot in each.inputs)
            cause.ranges.append((argument_name(slot, entry), now, usual))
        if far:
            cause.phase, cause.argument = "input", cause.ranges[0][0]
            self._blame_maker(step, *max(far.items(), key=lambda each: Range.times(*each[1])))
        return True

    def _blame_maker(self, step: Step, slot: ExternalTensor, ranges: tuple[Range, Range]) -> None:
        cause, moment = self._cause, next(e.number for e in step.entries if slot in e.inputs)
        if step.log is None or not (maker := find_maker(step.log, slot.storage, moment, *ranges)):
            return
        cause.phase, cause.op, cause.place = "forward" if maker.op else "", maker.op, maker.place
        cause.ranges += maker.ranges
        if not maker.op:
            cause.notes.append(f"{cause.argument} is out of range, and the script has computed it.")

    def _blame_operation(self, step: Step, before: Magnitudes, ratio: float) -> None:
        cause, now = self._cause, Magnitudes(self._deadline)
        gradient_norm(step, self._deadline, tracer=now)
        pairs = [(each, before.traced[k]) for k, each in now.traced.items() if k in before.traced]
        if len(pairs) < 0.9 * len(now.traced):
            raise TrialFailed("an ordinary batch runs other operations")
        suspects: dict[Place, int] = {}
        for order, pair in enumerate(pairs):
            if amplifies(*pair, ratio):
                suspects.setdefault(pair[0].place, order)
        lines = {key: each for key, each in before.traced.items() if each.place in suspects}
        suspected = step.most(len(suspects))
        for _ in range(_CANDIDATES):
            if (first := -step.most(-min(suspects.values(), default=math.inf))) == math.inf:
                break
            place = next((each for each, order in suspects.items() if order == first), None)
            # A derivative may amplify by itself, as that of a division does.
            limits: dict[Hashable, Traced] = {
                key: each for key, each in before.traced.items() if each.place == place
            }
            tamed = gradient_norm(step, self._deadline, tracer=Magnitudes(self._deadline, limits))
            if tamed < cause.bound:
                self._name_operation([pair for pair in pairs if pair[0].place == place], ratio)
                return
            suspects = {each: order for each, order in suspects.items() if each != place}
        # No line amplifies it if it outlasts all of them being held to their usual size.
        held = Magnitudes(self._deadline, lines)
        if not suspected or gradient_norm(step, self._deadline, tracer=held) >= cause.bound:
            cause.phase = "input"

    def _name_operation(self, on_the_line: list[tuple[Traced, Traced]], ratio: float) -> None:
        """The line's first gain may fall just short, where later operations multiply it."""
        cause = self._cause
        for traced, usual in on_the_line:
            if amplifies(traced, usual, math.sqrt(ratio)):
                cause.phase = "backward" if traced.node else "forward"
                cause.op, cause.place = traced.node or traced.kernel, traced.place
                both = zip(traced.operands, usual.operands, strict=False)
                cause.ranges = [(name, ours, theirs) for (name, ours), (_, theirs) in both]
                return


def _least_ratio(ratio: float) -> float:
    """A squared error's gradient grows with the square of an input, and no faster."""
    return float(max(LEAST_RATIO, ratio**0.4))


def _far_inputs(
    others: dict[ExternalTensor, Tensor], ratio: float
) -> dict[ExternalTensor, tuple[Range, Range]]:
    ranges = {s: (range_of(s.value), range_of(o)) for s, o in others.items() if not s.has_history}
    least = _least_ratio(ratio)
    return {slot: (now, usual) for slot, (now, usual) in ranges.items() if now.times(usual) > least}
