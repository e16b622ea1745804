"""The events of a training loop, of which a detector overrides those that it needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from gradaudit.detectors.base.context import Context
from gradaudit.guard import absorb
from gradaudit.model.audited import AuditedModel, MeasuredStep
from gradaudit.model.registry import Stepped
from gradaudit.notices import decline
from gradaudit.record.tape import Entry
from gradaudit_protos.v1.ingest_pb2 import Finding

T = TypeVar("T")


class Backward(NamedTuple):
    roots: list[Tensor]
    keeps_graph: bool
    # Its entry on the tape, if the step is on record.
    entry: Entry | None


class OptimizerStep(NamedTuple):
    optimizer: Optimizer
    models: Stepped


@dataclass(frozen=True, slots=True)
class Fault:
    """What a detector tells the policy about a step that is not finite, or is and spikes."""

    # False for an overflow that a scaler deals with.
    real: bool
    # The weights are bad already, so skipping cannot help.
    fatal: bool
    finding: Finding | None = None


class Detector:
    """One that raises is switched off alone, and says so."""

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

    def switch_off(self, error: Exception) -> None:
        absorb(error)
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

    def value_inspected(self, name: str, tensor: Tensor) -> None:
        """Before backward, the script is about to test a tensor or read it, as `item` does."""

    def before_backward(self, backward: Backward) -> None:
        """Any backward of the script's, whichever models it will reach."""

    def after_backward(self, step: MeasuredStep) -> Fault | None:
        """The model has been measured. Under accumulation a step may be measured several times."""

    def backward_ended(self, backward: Backward) -> None:
        """Every model that it reached has been measured."""

    def schedule_ended(self) -> None:
        """A pipeline's step has been measured and acted on, and is still on the tape."""

    def backward_failed(self, roots: Sequence[Tensor], error: BaseException) -> None:
        """`backward` or `grad` has raised. The script gets the error next."""

    def gradients_cleared(self, model: AuditedModel) -> None:
        """By `zero_grad` of an optimizer of its, or of the whole model."""

    def gradients_spoilt(self, model: AuditedModel, names: list[str]) -> Fault | None:
        """They were finite after backward, and the script has made them otherwise."""

    def weights_spoilt(self, model: AuditedModel, names: list[str]) -> Fault | None:
        """An optimizer of the script's own has just made them non-finite."""

    def before_update(self, update: OptimizerStep) -> None:
        """The gradients are as the optimizer will find them."""

    def after_update(self, update: OptimizerStep) -> None:
        """The optimizer has returned."""

    def update_left_out(self, update: OptimizerStep) -> None:
        """A scaler has not called the optimizer."""

    def model_removed(self, model: AuditedModel) -> None:
        """Its audit ends, as every model's does at exit."""

    def before_exit(self) -> None:
        """The process is exiting, or its last audit has been closed."""
