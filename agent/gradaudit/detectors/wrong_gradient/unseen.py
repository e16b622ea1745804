"""Tells `gradaudit check` of a model whose operations no deep audit can see."""

from gradaudit.detectors.base.detector import Detector
from gradaudit.detectors.wrong_gradient.check import Check
from gradaudit.model.audited import AuditedModel, MeasuredStep
from gradaudit_protos.checks import DEEP_AUDIT, SPLIT_MODEL


class Unseen(Check):
    name = DEEP_AUDIT
    follows = (Detector.after_backward,)

    def is_wanted(self) -> bool:
        return False

    def model_entered(self, model: AuditedModel, intercepted: bool) -> None:
        if not intercepted:
            self.not_run("compiled code hides its operations; check once without compiling")

    def after_backward(self, step: MeasuredStep) -> None:
        self.rest(step.model)
        if not self.context.options.deep_every:
            self.not_run("--deep-every is 0")
        elif not step.model.backend.audits_deeply():
            self.not_run(SPLIT_MODEL)
