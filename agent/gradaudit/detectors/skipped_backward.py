"""Forwards that had no backward, which explain why a rank's peers wait for it."""

import sys
from dataclasses import dataclass

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Backward, Detector
from gradaudit.model.audited import AuditedModel


@dataclass(slots=True)
class _Habit:
    forwards: int = 0
    usual_forwards: int | None = None
    skipped_step: int | None = None


class SkippedBackward(Detector):
    """A model may take several forwards to a backward, so only more than usual count.

    It makes no finding. The auditor reads the step from the model's progress.
    """

    follows = (Detector.after_forward, Detector.before_backward)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._habits: dict[AuditedModel, _Habit] = {}

    def after_forward(self, model: AuditedModel) -> None:
        if not model.backend.wrapper_name:
            self.rest(model)
            return
        (self._habits.get(model) or self._habits.setdefault(model, _Habit())).forwards += 1
        model.progress.skipped_backward_step = model.backend.step

    def before_backward(self, backward: Backward) -> None:
        for model, habit in self._habits.items():
            if habit.forwards > (habit.usual_forwards or habit.forwards):
                habit.skipped_step = model.step
            habit.usual_forwards, habit.forwards = habit.forwards or habit.usual_forwards, 0
            model.progress.skipped_backward_step = habit.skipped_step

    def before_exit(self) -> None:
        if getattr(sys, "last_value", None) is not None:  # The traceback tells that story.
            for model in self._habits:
                model.progress.skipped_backward_step = None

    def model_removed(self, model: AuditedModel) -> None:
        self._habits.pop(model, None)
