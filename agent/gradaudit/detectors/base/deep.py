"""The further events of a deep audit, in which every operation inside the model is intercepted."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradaudit.detectors.base.detector import Detector, Event
from gradaudit.model.audited import AuditedModel
from gradaudit.sites import Place


@dataclass(eq=False, slots=True)
class Audit:
    model: AuditedModel
    step: int
    # The line and the module that are running.
    place: Callable[[], Place]
    # The models whose calls are under way, innermost last.
    calling: list[AuditedModel]
    # How many calls under way have a backward of their own, which hides their nodes.
    inside_function: int = 0


@dataclass(eq=False, slots=True)
class Operation:
    name: str
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    inputs: list[Tensor]
    # The arguments that it changes in place.
    written: list[Tensor]


@dataclass(eq=False, slots=True)
class WholeCall:
    """The call of a custom Function or of compiled code, whose nodes are seen once it returns."""

    owner: Any
    args: Any
    kwargs: Any
    inputs: list[Tensor]

    @property
    def is_function(self) -> bool:
        return isinstance(self.owner, type)

    @property
    def is_checkpoint(self) -> bool:
        """A reentrant one is a Function that is handed the code to run."""
        return self.is_function and any(map(callable, self.args))


class DeepDetector(Detector):
    """For what is too slow to look for in every step. `--deep-every` says when it runs.

    It gets the ordinary events only while it is busy.
    """

    follows: Collection[Event] = ()

    def audit_began(self, audit: Audit) -> None:
        """A model is called in a step that is due."""

    def audit_ended(self) -> None:
        """It is reported as late as the next step's forward."""

    def audit_abandoned(self) -> None:
        """It has missed some operations, so nothing may be concluded. `audit_ended` comes next."""

    def model_entered(self, model: AuditedModel, intercepted: bool) -> None:
        """The operations of compiled models, and of most split ones, are not `intercepted`."""

    def model_returned(self) -> None:
        """The innermost call of a model has ended."""

    def before_operation(self, operation: Operation) -> None:
        """Operations never nest."""

    def after_operation(self, operation: Operation, outputs: list[Tensor], result: Any) -> None:
        """It is not reported for one that raises."""

    def whole_call_began(self, call: WholeCall) -> None:
        """Such calls may nest."""

    def whole_call_ended(self, call: WholeCall, outputs: list[Tensor]) -> None:
        """One that has raised has no outputs."""

    def nested_backward(self, roots: Sequence[Tensor]) -> None:
        """A node calls backward, as a reentrant checkpoint does on what it has recomputed."""

    def saving_hooks(self, hooks: Any) -> None:
        """It may wrap their `pack_hook` and `unpack_hook`, which are put back afterwards."""

    def before_buffer_sync(self, model: AuditedModel) -> None:
        """A wrapper is about to overwrite the model's buffers."""

    def after_buffer_sync(self) -> None:
        """It has done so."""
