"""A NaN or an Inf in a gradient, a weight or a loss, and a scaler's routine overflows."""

from torch import Tensor

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Backward, Detector, Fault
from gradaudit.detectors.nonfinite.diagnosing import Diagnoser
from gradaudit.detectors.nonfinite.fatal_errors import FatalErrors
from gradaudit.detectors.nonfinite.faults import Faults
from gradaudit.detectors.nonfinite.lost_loss import LostLoss
from gradaudit.model.audited import AuditedModel, MeasuredStep
from gradaudit.model.registry import AuditedOptimizer
from gradaudit.sites import Stack


class NonFinite(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._diagnoser = Diagnoser(context)
        self._faults = Faults(context, self._diagnoser, self.wake)
        self._lost_loss = LostLoss(context, self._faults, self._diagnoser)
        self._fatal_errors = FatalErrors(context, self._faults)

    def before_forward(self, model: AuditedModel) -> None:
        self._diagnoser.note_forward(model)
        self._lost_loss.note_forward(model)

    def after_forward(self, model: AuditedModel) -> None:
        self._lost_loss.stand_by(model)

    def forward_failed(self, model: AuditedModel, error: BaseException) -> None:
        self.set_busy(True)
        if not self._lost_loss.forward_raised(model, error):
            self._fatal_errors.error_raised(error, [])

    def error_raised(self, error: BaseException, operands: list[Tensor]) -> None:
        self.set_busy(True)
        if not self._lost_loss.has_explained():
            self._fatal_errors.error_raised(error, operands)

    def assert_tripped(self, operand: Tensor, op: str, stack: Stack) -> None:
        if not self._lost_loss.end_with_what_is_held():
            self._fatal_errors.assert_tripped(operand, op, stack)

    def value_inspected(self, name: str, tensor: Tensor) -> None:
        if self._lost_loss.value_inspected(name, tensor):
            self.set_busy(True)

    def before_backward(self, backward: Backward) -> None:
        self._fatal_errors.training_went_on()
        self._lost_loss.backward_began(backward.entry)
        self.set_busy(False)

    def after_backward(self, step: MeasuredStep) -> Fault | None:
        if step.healthy:
            self._faults.note_healthy(step.model)
            if not step.model.backend.borrows_weights:  # Its standby follows each forward.
                self.rest(step.model)
            return None
        self._lost_loss.note_faulty_gradient()
        return self._faults.judge(step)

    def gradients_cleared(self, model: AuditedModel) -> None:
        self._faults.note_cleared(model)

    def gradients_made_nonfinite(self, model: AuditedModel, names: list[str]) -> Fault:
        return self._faults.born_late(model, names, in_weights=False)

    def weights_made_nonfinite(self, model: AuditedModel, names: list[str]) -> Fault:
        return self._faults.born_late(model, names, in_weights=True)

    def after_update(self, update: AuditedOptimizer) -> None:
        for model in update.models:
            self._faults.after_update(model)

    def update_came_first(self, model: AuditedModel) -> None:
        self._faults.after_update(model)

    def model_removed(self, model: AuditedModel) -> None:
        self._faults.last_look(model)
        self._diagnoser.forget(model)
        self._lost_loss.forget(model)

    def before_exit(self) -> None:
        explained = self._lost_loss.has_explained()
        self._lost_loss.before_exit()
        self._fatal_errors.before_exit(explained=explained)
