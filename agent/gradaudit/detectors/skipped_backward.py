"""Forwards that had no backward, which explain why a rank's peers wait for it."""

import weakref

from gradaudit.watch.model import AuditedModel


class _Habit:
    def __init__(self) -> None:
        self.forwards = 0
        self.usual_forwards: int | None = None
        self.skipped_step: int | None = None


class SkippedBackwards:
    """A model may take several forwards to a backward, so only more than usual count."""

    def __init__(self) -> None:
        self._habits: weakref.WeakKeyDictionary[AuditedModel, _Habit] = weakref.WeakKeyDictionary()

    def note_forward(self, model: AuditedModel) -> None:
        self._habits.setdefault(model, _Habit()).forwards += 1
        model.pulse.skipped_backward_step = model.step

    def note_backward(self) -> None:
        for model, habit in self._habits.items():
            if habit.forwards > (habit.usual_forwards or habit.forwards):
                habit.skipped_step = model.step
            habit.usual_forwards, habit.forwards = habit.forwards or habit.usual_forwards, 0
            model.pulse.skipped_backward_step = habit.skipped_step
