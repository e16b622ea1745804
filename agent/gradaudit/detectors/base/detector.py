"""The events of a training loop, of which a detector overrides those that it needs."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from gradaudit.detectors.base.context import Context
from gradaudit.guard import absorb, is_out_of_memory
from gradaudit.model.audited import AuditedModel, MeasuredStep
from gradaudit.model.registry import AuditedOptimizer
from gradaudit.notices import decline
from gradaudit.record.entries import Entry
from gradaudit.sites import Stack
from gradaudit_protos.v1.ingest_pb2 import Finding

T = TypeVar("T")
# A method of `Detector`.
Event = Callable[..., Any]


class Backward(NamedTuple):
    roots: list[Tensor]
    keeps_graph: bool
    # Its entry in the log, if the step is on record.
    entry: Entry | None


class Clip(NamedTuple):
    limit: float
    # Both are None where each value is clipped by itself.
    order: float | None
    norm: Tensor | None
    # How many gradients it was given.
    tensors: int
    # What they are still multiplied by.
    loss_scale: Tensor | None


@dataclass(frozen=True, slots=True)
class Fault:
    """What a detector tells the policy about a step that is not finite, or is and spikes."""

    # False for an overflow that a scaler deals with.
    real: bool
    # The weights are bad already, so skipping cannot help.
    fatal: bool
    finding: Finding | None = None


class Detector:
    """One that raises is switched off alone, and says so.

    A healthy step must cost next to nothing, so a detector gets the events of `EVERY_STEP` only
    while it needs them. It may get them at any other time too.
    """

    # The events that it gets for each model, and those that it still gets while it rests.
    follows: Collection[Event]
    follows_at_rest: Collection[Event] = ()

    def __init__(self, context: Context) -> None:
        self.context = context
        self.findings = context.findings
        self.switched_off = False

    def guarded(self, function: Callable[..., T], *args: Any) -> T | None:
        """For a hook that the detector gives to torch."""
        if self.switched_off:
            return None
        try:
            return function(*args)
        except Exception as error:
            self.switch_off(error)
            return None

    def rest(self, model: AuditedModel, rounds: float = math.inf) -> None:
        """It has nothing to do for this model until so many more of its rounds have ended."""
        self.context.schedule.rest(self, model, rounds)

    def wake(self, model: AuditedModel) -> None:
        self.context.schedule.wake(self, model)

    def set_busy(self, busy: bool) -> None:
        """While it is busy it gets every event, of every model."""
        self.context.schedule.set_busy(self, busy)

    def switch_off(self, error: Exception) -> None:
        absorb(error)
        if is_out_of_memory(error):  # The script may be about to try a smaller batch.
            self.context.memory_ran_out()
            return
        self.switched_off = True
        decline(f"the {type(self).__name__} detector failed, and is off for the rest of the run")

    def sampler_started(self, sampler: Any) -> None:
        """A pass over a `DistributedSampler` begins."""

    def wrapper_called(self, model: AuditedModel, args: Any, kwargs: Any) -> None:
        """With gradients on or off. `before_forward` comes next if they are on."""

    def before_forward(self, model: AuditedModel) -> None:
        """The model, or a part of it, is called with gradients on."""

    def after_forward(self, model: AuditedModel) -> None:
        """That call has returned."""

    def forward_failed(self, model: AuditedModel, error: BaseException) -> None:
        """A call of the model has raised, with gradients on or off."""

    def error_raised(self, error: BaseException, operands: list[Tensor]) -> None:
        """An operation, a module or a distribution has raised, outside any model."""

    def assert_tripped(self, operand: Tensor, op: str, stack: Stack) -> None:
        """This operation has been given a NaN, at which the device is about to end the job."""

    def value_inspected(self, name: str, tensor: Tensor) -> None:
        """Before backward, the script is about to test a tensor or read it, as `item` does."""

    def before_backward(self, backward: Backward) -> None:
        """Any backward of the script's, whichever models it will reach."""

    def before_measurement(self, models: Sequence[AuditedModel], loss: Tensor | None) -> None:
        """Their gradients are complete. What `model.readings` is asked for now comes next."""

    def after_backward(self, step: MeasuredStep) -> Fault | None:
        """The verdict on a backward. Under accumulation a step may have several.

        On an accelerator it may come after the update. The model's counters and `context.record`
        are then as that backward left them, and its gradients and weights are not.
        """

    def verdicts_given(self) -> None:
        """The policy has acted on them, so no peer waits. Told only while some detector is busy."""

    def update_came_first(self, model: AuditedModel) -> None:
        """A late verdict has found a gradient not finite, which an update has applied already."""

    def backward_ended(self, backward: Backward) -> None:
        """It has returned. Told only while some detector is busy."""

    def reduction_unfinished(self, model: AuditedModel, roots: Sequence[Tensor]) -> None:
        """A backward has ended, and this model's wrapper still waits for some gradient."""

    def backward_failed(self, roots: Sequence[Tensor], error: BaseException) -> None:
        """`backward` or `grad` has raised. The script gets the error next."""

    def gradients_cleared(self, model: AuditedModel) -> None:
        """By `zero_grad` of an optimizer of its, or of the whole model."""

    def gradients_clipped(self, model: AuditedModel, clip: Clip) -> None:
        """By one of the functions of `torch.nn.utils`."""

    def gradients_written(self, model: AuditedModel, still_scaled: bool) -> None:
        """The script's own code may have changed them since backward. The verdict has come."""

    def gradients_made_nonfinite(self, model: AuditedModel, names: list[str]) -> Fault | None:
        """They were finite after backward, and the script has made them otherwise."""

    def weights_made_nonfinite(self, model: AuditedModel, names: list[str]) -> Fault | None:
        """An optimizer of the script's own has just made them non-finite."""

    def before_update(self, update: AuditedOptimizer) -> None:
        """The gradients are as the optimizer will find them."""

    def after_update(self, update: AuditedOptimizer) -> None:
        """The optimizer has returned."""

    def update_left_out(self, update: AuditedOptimizer) -> None:
        """A scaler has not called the optimizer."""

    def parameter_built(self) -> None:
        """The script has built a parameter, perhaps for one of the models."""

    def model_converted(self, model: AuditedModel) -> None:
        """It is about to be moved or cast, so no view of its weights may be kept."""

    def model_removed(self, model: AuditedModel) -> None:
        """Its audit ends, as every model's does at exit."""

    def before_exit(self) -> None:
        """The process is exiting, or its last audit has been closed."""


EVERY_STEP: frozenset[Event] = frozenset(
    {
        Detector.wrapper_called,
        Detector.before_forward,
        Detector.after_forward,
        Detector.gradients_cleared,
        Detector.gradients_clipped,
        Detector.gradients_written,
        Detector.before_backward,
        Detector.before_measurement,
        Detector.after_backward,
        Detector.before_update,
        Detector.after_update,
        Detector.update_left_out,
    }
)
Detector.follows = EVERY_STEP
