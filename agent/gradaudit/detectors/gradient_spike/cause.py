"""What made a step spike. Nothing is blamed until a replay without it has shown no spike.

The control is an ordinary earlier batch on today's weights. If that spikes too, the batch is
innocent.
"""

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import Tensor

from gradaudit.detectors.gradient_spike.magnitudes import Magnitudes, Range, Traced, range_of
from gradaudit.detectors.gradient_spike.ordinary import OrdinarySteps
from gradaudit.host.deadline import Deadline
from gradaudit.origins.step import Spiked, Step
from gradaudit.origins.trials import TrialFailed, batch_of, changed, gradient_norm, micro_batches
from gradaudit.replay.argument_names import argument_name
from gradaudit.sites import Place
from gradaudit.watch.tape import ExternalTensor

_LEAST_RATIO = 3.0
_CANDIDATES = 3
# These grow where many ordinary terms point the same way, and amplify nothing.
_SUMS = frozenset(
    "mm bmm addmm baddbmm mv addmv dot sum mean add add_ sub index_add index_add_ index_put"
    " index_put_ scatter_add scatter_add_ convolution convolution_backward"
    " embedding_dense_backward nll_loss_forward nll_loss2d_forward".split()
)
_SUMS_IN_BACKWARD = re.compile("attention|embedding|rnn|lstm|gru|prelu|upsample")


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
    # What another stage has sent is out of range, or may be.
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
        _Search(cause, deadline).run(step, spiked.value, spiked.usual, ordinary)
    except TrialFailed as failure:
        cause.notes.append(f"The search for its cause stopped: {failure}.")
    return cause


class _Search:
    def __init__(self, cause: Cause, deadline: Deadline) -> None:
        self._cause = cause
        self._deadline = deadline

    def run(self, whole: Step, norm: float, usual: float, ordinary: OrdinarySteps) -> None:
        cause, deadline, parts = self._cause, self._deadline, micro_batches(whole)
        if not parts or any(each.overwritten for each in whole.external_tensors):
            raise TrialFailed("the step is not on record as it ran")
        norms = [gradient_norm(each, deadline) for each in parts]
        largest = max(norms)
        # The step's norm may be that of an average, where a hook of the script's reduces.
        averaged = len(whole.model.ranks) if whole.model.values_cross_ranks else 1
        if not norm / (1 + len(parts)) < largest < 2 * norm * averaged:
            raise TrialFailed(f"a replay gave {largest:.3g}, unlike the step")
        step = cause.step = parts[norms.index(largest)]
        cause.norm, cause.bound = largest, math.sqrt(largest * usual)
        if len(parts) > 1:
            cause.micro_batch = whole.model.micro_batch_of(norms.index(largest))
        cause.received = whole.model.receives_activations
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
        ratio = largest / max(control_norm, usual / len(parts))
        if any(each.has_history and each.source is None for each in batch):
            raise TrialFailed("part of the graph was built outside the recorded step")
        if cause.received:
            self._blame_in_a_stage(step, others, before, ratio)
        elif not self._blame_input(step, others, ratio):
            self._blame_operation(step, before, ratio)

    def _blame_in_a_stage(
        self, step: Step, others: dict[ExternalTensor, Tensor], before: Magnitudes, ratio: float
    ) -> None:
        """A large gradient may be the echo of what this stage has sent, so it is set aside."""
        cause, far = self._cause, _far_inputs(others, ratio)
        received = [slot for slot in far if step.model.was_received(slot.storage)]
        gradients = {slot: others[slot] for slot in received if slot in step.entries[-1].inputs}
        if len(gradients) < len(received):
            return
        with changed(gradients):
            if gradients and gradient_norm(step, self._deadline) < cause.bound:
                return
            if not self._blame_input(step, others, ratio):
                self._blame_operation(step, before, ratio)
        cause.received = not (cause.op or cause.argument)

    def _blame_input(self, step: Step, others: dict[ExternalTensor, Tensor], ratio: float) -> bool:
        far = _far_inputs(others, ratio)
        cut = {s: s.value.clamp(usual.low, usual.high) for s, (_, usual) in far.items()}
        tame = {s: others[s] if others[s].shape == s.value.shape else cut[s] for s in far}
        cause = self._cause
        if not far or not gradient_norm(step, self._deadline, tame) < cause.bound:
            return False
        for slot, (now, usual) in far.items():
            entry = next(each for each in step.entries if slot in each.inputs)
            cause.ranges.append((argument_name(slot, entry), now, usual))
        cause.phase, cause.argument = "input", cause.ranges[0][0]
        return True

    def _blame_operation(self, step: Step, before: Magnitudes, ratio: float) -> None:
        cause, now = self._cause, Magnitudes(self._deadline)
        gradient_norm(step, self._deadline, tracer=now)
        pairs = [(each, before.traced[k]) for k, each in now.traced.items() if k in before.traced]
        if len(pairs) < 0.9 * len(now.traced):
            raise TrialFailed("an ordinary batch runs other operations")
        suspects = dict.fromkeys(pair[0].place for pair in pairs if _amplifies(*pair, ratio))
        for place in list(suspects)[:_CANDIDATES]:
            # The line's first gain may fall just short, where later operations multiply it.
            on_the_line = (pair for pair in pairs if pair[0].place == place)
            traced, usual = next(x for x in on_the_line if _amplifies(*x, math.sqrt(ratio)))
            # A derivative may amplify by itself, as that of a division does.
            limits: dict[Hashable, Traced] = {
                key: each for key, each in before.traced.items() if each.place == traced.place
            }
            tamed = gradient_norm(step, self._deadline, tracer=Magnitudes(self._deadline, limits))
            if tamed < cause.bound:
                cause.phase = "backward" if traced.node else "forward"
                cause.op, cause.place = traced.node or traced.kernel, traced.place
                both = zip(traced.operands, usual.operands, strict=False)
                cause.ranges = [(name, ours, theirs) for (name, ours), (_, theirs) in both]
                return
        # No line amplifies it if it outlasts all of them being held to their usual size.
        limits = {key: each for key, each in before.traced.items() if each.place in suspects}
        held = Magnitudes(self._deadline, limits)
        if not suspects or gradient_norm(step, self._deadline, tracer=held) >= cause.bound:
            cause.phase = "input"


def _far_inputs(
    others: dict[ExternalTensor, Tensor], ratio: float
) -> dict[ExternalTensor, tuple[Range, Range]]:
    """A squared error's gradient grows with the square of an input, and no faster."""
    ranges = {s: (range_of(s.value), range_of(o)) for s, o in others.items() if not s.has_history}
    least = max(_LEAST_RATIO, ratio**0.4)
    return {slot: (now, usual) for slot, (now, usual) in ranges.items() if now.times(usual) > least}


def _amplifies(now: Traced, usual: Traced, ratio: float) -> bool:
    # A normalisation's other results are the gradients of its weights, which are sums.
    outputs = now.outputs[:1] if now.kernel.endswith("norm_backward") else now.outputs
    made = max(map(Range.times, outputs, usual.outputs), default=1.0)
    operands = zip(now.operands, usual.operands, strict=False)
    given = max((ours.times(theirs) for (_, ours), (_, theirs) in operands), default=1.0)
    far = made > max(_LEAST_RATIO, math.sqrt(ratio))
    sums = now.kernel in _SUMS or (now.node and _SUMS_IN_BACKWARD.search(now.kernel))
    return far and made > _LEAST_RATIO * given and not sums
