"""Micro-batches whose gradient is cleared before the update, so that only the last one counts."""

from dataclasses import dataclass

from gradaudit import sites
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.deep import Audit
from gradaudit.detectors.base.detector import Backward
from gradaudit.detectors.wrong_gradient.check import Check, Flaw
from gradaudit.model.audited import AuditedModel
from gradaudit.model.registry import AuditedOptimizer
from gradaudit.record.phases import AFTER_BACKWARD
from gradaudit.sites import Place, Stack
from gradaudit.torch_internals.optimizers import is_in_a_step
from gradaudit.torch_internals.tensors import storage_key

# A script that makes no update within so many backwards is left until the next deep audit.
_MOST_BACKWARDS = 64


@dataclass(slots=True)
class _Backward:
    stack: Stack
    # The number of the log's next entry.
    moment: int
    cleared_at: Stack = ()


class LostBatches(Check):
    name = "accumulation"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._backwards: list[_Backward] = []
        # The models that have lost some in an earlier audit. Once may be a batch that was skipped.
        self._suspected: set[AuditedModel] = set()

    def audit_began(self, audit: Audit) -> None:
        if self.audit is None or self.audit.model is not audit.model:
            self._stop()
            super().audit_began(audit)

    def audit_ended(self) -> None:
        """Under DDP each synced backward ends an audit, so it goes on until the update."""
        if self.audit is not None and not self.audit.model.backend.wrapper_name:
            self._stop()

    def _stop(self) -> None:
        self._backwards = []
        super().audit_ended()

    def before_backward(self, backward: Backward) -> None:
        if len(self._backwards) >= _MOST_BACKWARDS:
            self._stop()
        elif self.audit is not None and not is_in_a_step():
            moment = self.context.recorder.log.next_number
            self._backwards.append(_Backward(sites.current_stack(), moment))

    def gradients_cleared(self, model: AuditedModel) -> None:
        kept = [each for each in self._backwards if not each.cleared_at]
        if self.audit is None or model is not self.audit.model or not kept:
            return
        if self._were_used(model, kept[0].moment):
            self._stop()
        for each in kept:
            each.cleared_at = sites.current_stack()

    def _were_used(self, model: AuditedModel, since: int) -> bool:
        """As per-sample gradients are, or those from which the weights are moved by hand."""
        log, gradients = self.context.recorder.log, model.network.gradients()
        own = set(map(storage_key, [*gradients, *model.all_parameters]))
        recent = [each for each in log.context if each.number >= since]
        unseen = log.phase.cut_short or log.phase.touched_more or not gradients
        touched = not own.isdisjoint(log.phase.touched) and log.phase.name == AFTER_BACKWARD
        read = any(value.memory.key in own for each in recent for value in each.operands)
        return unseen or touched or read or not model.measured_healthy

    def before_update(self, update: AuditedOptimizer) -> None:
        audit, backwards = self.audit, self._backwards
        self._stop()
        if audit is None or (model := audit.model) not in update.models:
            return
        lines = {each.stack for each in backwards if not each.cleared_at}
        lost = [each for each in backwards if each.cleared_at and each.stack in lines]
        if not lost:
            self._suspected.discard(model)
            if len(backwards) > 1:
                self.passed()
        elif model not in self._suspected:
            self._suspected.add(model)
            self.context.audit_soon(model)
        else:
            total = sum(each.stack in lines for each in backwards)
            self.report(
                Flaw(
                    model=model,
                    step=audit.step,
                    place=Place(lost[0].cleared_at),
                    summary=f"the gradients of {len(lost)} in {total} micro-batches are cleared"
                    " before the update",
                    why="Their backwards ran, and nothing used the result.",
                    fix="Call `zero_grad()` once for each `step()`, and not for each micro-batch.",
                    size=len(lost) / total,
                    parameters=list(model.network.parameters),
                )
            )

    def model_removed(self, model: AuditedModel) -> None:
        self._stop()
        self._suspected.discard(model)
