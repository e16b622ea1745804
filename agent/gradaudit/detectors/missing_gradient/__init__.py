"""A parameter that is used in forward and gets no gradient."""

import heapq
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from gradaudit import sites
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.deep import Audit, DeepDetector, Operation, WholeCall
from gradaudit.detectors.base.detector import Backward
from gradaudit.detectors.base.findings import name_parameters, set_place
from gradaudit.detectors.missing_gradient.cuts import CHECKPOINT, Cut, Cuts
from gradaudit.detectors.missing_gradient.unfinished import UnfinishedReductions
from gradaudit.hooks import live
from gradaudit.model.audited import AuditedModel
from gradaudit.model.registry import AuditedOptimizer
from gradaudit.sites import printable
from gradaudit.torch_internals.compiler import is_compiled
from gradaudit.torch_internals.tensors import local_part

_MOST_MODELS = 16
_CALLED_AT = operator.attrgetter("called_at")


class MissingGradient(DeepDetector):
    """A deep audit finds the cut. In any step, a reduction that never ends shows one too."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._audit: Audit | None = None
        # The latest audit's. They outlast it until an optimizer's step has judged them.
        self._cuts: Cuts | None = None
        self._followed: list[AuditedModel] = []
        self._unfinished = UnfinishedReductions(context, self._audited_cuts)

    def audit_began(self, audit: Audit) -> None:
        if not audit.model.backend.audits_deeply():
            return
        self.set_busy(True)
        # Of a sweep's many models, only the latest take part in one step.
        models = self.context.models
        self._followed = list(models) if len(models) <= _MOST_MODELS else self._latest(audit)
        followed = (each for each in self._followed if each.backend.audits_deeply())
        parameters = [p for each in followed for p in each.network.parameters.values()]
        self._audit, self._cuts = audit, Cuts(parameters, audit.place, self._parameter_behind)

    def _latest(self, audit: Audit) -> list[AuditedModel]:
        latest = heapq.nlargest(_MOST_MODELS, self.context.models, key=_CALLED_AT)
        return list(dict.fromkeys([audit.model, *latest]))

    def _parameter_behind(self, used: Tensor) -> Tensor:
        for model in self._followed:
            used = model.backend.parameter_behind(used)
        return used

    def audit_ended(self) -> None:
        self._audit = None
        if self._cuts is not None:
            self._cuts.stop_following()

    def audit_abandoned(self) -> None:
        self._cuts = None

    def model_removed(self, model: AuditedModel) -> None:
        self._cuts, self._followed = None, []

    def model_entered(self, model: AuditedModel, intercepted: bool) -> None:
        if self._cuts is not None and not intercepted:
            self._cuts.trust(model.network.parameters.values())

    def after_operation(self, operation: Operation, outputs: list[Tensor], result: Any) -> None:
        if self._audit is not None and self._cuts is not None:
            if self._audit.inside_function:
                self._cuts.note_inside_function(operation.inputs)
            self._cuts.note(operation.name, operation.args, operation.inputs, outputs, result)

    def whole_call_ended(self, call: WholeCall, outputs: list[Tensor]) -> None:
        if self._audit is not None and self._cuts is not None:
            if isinstance(call.owner, nn.Module) and is_compiled(call.owner):
                self._cuts.trust(call.owner.parameters())
            if call.is_function and not self._audit.inside_function:
                self._cuts.function_ended(call.inputs, outputs, call.is_checkpoint)
            self._cuts.pass_through(call.inputs, outputs)

    def before_forward(self, model: AuditedModel) -> None:
        if self._unfinished.confirm(model) and self._cuts is not None:
            # They have been reported as the error that they cause.
            self._cuts.trust(model.network.parameters.values())

    def before_backward(self, backward: Backward) -> None:
        if self._audit is not None and self._cuts is not None:
            self._cuts.note_backward(backward.roots)

    def before_measurement(self, models: Sequence[AuditedModel], loss: Tensor | None) -> None:
        for model in models:
            self._unfinished.withdraw(model)
        self.set_busy(self._cuts is not None or self._unfinished.has_any())

    def reduction_unfinished(self, model: AuditedModel, roots: Sequence[Tensor]) -> None:
        self._unfinished.check(model, list(roots))
        if self._unfinished.has_any():
            self.set_busy(True)

    def backward_failed(self, roots: Sequence[Tensor], error: BaseException) -> None:
        if not any(root.requires_grad for root in roots) and self._report_cuts(None):
            self.context.reporter.wait_until_spooled()

    def before_update(self, update: AuditedOptimizer) -> None:
        for model in update.models:
            self.before_forward(model)

    def after_update(self, update: AuditedOptimizer) -> None:
        if self._cuts is not None and not self._was_meant_for_another_model(update):
            self._report_cuts(each for _, stepped in update.shares for each in stepped)

    update_left_out = after_update

    def _was_meant_for_another_model(self, update: AuditedOptimizer) -> bool:
        """A critic's optimizer that was given the generator does not make a `detach` wrong."""
        if not live.repeats_an_older_one(update.optimizer):
            return False
        held = live.optimized_ids()
        others = (each.network for each in self.context.models)
        return any(held.isdisjoint(each.names) and each.gradients() for each in others)

    def _audited_cuts(self, parameters: list[Tensor]) -> list[Cut] | None:
        if self._audit is None or self._cuts is None:
            return None
        found = self._cuts.found(parameters)
        return found if found or self._audit.step == self._audit.model.step else None

    def _report_cuts(self, stepped: Iterable[Tensor] | None) -> bool:
        """Only a parameter that an optimizer is about to step is meant to have a gradient."""
        if self._cuts is None:
            return False
        found = self._cuts.found(stepped)
        for cut in found:
            self._report(cut)
        if self._audit is None:
            self._cuts = None
        return bool(found)

    def _report(self, cut: Cut) -> None:
        first = id(cut.parameters[0])
        model = self.context.models.by_parameter[first][0]
        names = [
            name
            for each in cut.parameters
            if (name := model.network.names.get(id(each))) is not None
            and not self.context.options.ignores("missing_gradient", name, cut.place.module)
            # Backwards since the audit may have given it one.
            and not (self._audit is None and each.grad is not None and local_part(each.grad).any())
        ]
        step = max(0, model.step - (not model.backend.syncing))
        place = sites.user_line(cut.place.stack)
        if not names or not (finding := self.findings.once("missing_gradient", model, place, step)):
            return
        name_parameters(finding, names)
        set_place(finding, cut.place)
        finding.cause.op, finding.cause.tensor = cut.op, printable(names[0])
        finding.summary = printable(f"{cut.op} cuts {names[0]} off from the loss")
        finding.evidence.why = "Its value is used in forward, but no gradient can come back to it."
        finding.evidence.fix = (
            "Keep the path differentiable, or freeze these parameters with `requires_grad_(False)`."
        )
        if cut.op == CHECKPOINT:
            finding.evidence.why = "No input of it needs a gradient, so backward never enters it."
            finding.evidence.fix = "Pass `use_reentrant=False`."
        self.findings.publish(finding)
