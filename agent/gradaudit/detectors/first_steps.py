"""Noting each model's first step, which a capsule compares a faulty step with."""

from gradaudit.capsule.start import arguments, state
from gradaudit.capsule.start.calls import latest_batches
from gradaudit.capsule.start.first_step import FirstStep, other_modules
from gradaudit.capsule.writing import finish_writes
from gradaudit.detectors.base.detector import Detector
from gradaudit.model.audited import AuditedModel, MeasuredStep
from gradaudit.model.registry import AuditedOptimizer


class FirstSteps(Detector):
    """It finds no fault. It works until a model's first update, and then rests."""

    follows = (Detector.after_backward, Detector.after_update)

    def after_backward(self, step: MeasuredStep) -> None:
        context, model = self.context, step.model
        if not context.options.capsule_mb:
            return self.rest(model)
        if (first := context.first_steps.get(model)) is None:
            first = context.first_steps[model] = FirstStep(model.step, model.progress.global_step)
            entries, log = context.record.entries, context.recorder.log
            first.note_calls(
                [*arguments.preparation(log, entries, model.key, model.step), *entries]
            )
            first.state = state.stamps(model.backend, model.network.roots, entries)
            for module in other_modules(entries, model.network.modules()).values():
                first.state |= state.stamps(None, [module], ())
        if model.updates.count or model.step > first.step + 1:
            return self.rest(model)
        first.backwards += 1
        return None

    def after_update(self, update: AuditedOptimizer) -> None:
        for model in update.models:
            first, last = self.context.first_steps.get(model), model.updates.last
            if first is not None and last is not None and not first.rates:
                first.note_calls(self.context.recorder.log.context)
                first.rates, first.batches = last.rates, len(latest_batches())
            self.rest(model)

    def model_removed(self, model: AuditedModel) -> None:
        self.context.first_steps.pop(model, None)

    def before_exit(self) -> None:
        finish_writes(self.context.options.diagnose_seconds)
