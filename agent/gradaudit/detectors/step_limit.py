"""Ends the job of `gradaudit check`, or of a replay, once a model has had its updates."""

from gradaudit.detectors.base.detector import Detector
from gradaudit.hooks import live
from gradaudit.model.audited import AuditedModel
from gradaudit.model.registry import AuditedOptimizer

# A script that never updates is ended after so many backwards for each update that is due.
_BACKWARDS = 64


class StepLimit(Detector):
    follows = (Detector.before_forward, Detector.after_update, Detector.update_left_out)

    def before_forward(self, model: AuditedModel) -> None:
        """Weights that are moved by hand show a step only by the next one."""
        limit = self.context.options.steps
        if not (limit and self.context.link.launch):
            self.rest(model)
        elif (
            model.step >= limit and _updates(model) >= limit
        ) or model.rounds >= limit * _BACKWARDS:
            self.context.end_job()

    def after_update(self, update: AuditedOptimizer) -> None:
        for model in update.models:
            self.before_forward(model)

    update_left_out = after_update


def _updates(model: AuditedModel) -> int:
    """Under DDP each synced backward is a step. An engine with its own optimizer counts updates."""
    if live.optimized_ids().isdisjoint(map(id, model.all_parameters)):
        return model.step
    return model.updates.count + model.updates.left_out
