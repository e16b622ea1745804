"""Step numbers as the user's logs and checkpoints have them."""

import sys
import weakref
from collections.abc import Callable, Collection
from typing import Any

from gradaudit import sites

# Reading an optimizer's count may wait for the device, so in between it is counted on.
_REREAD_UPDATES = 1024


class UserSteps:
    """What `set_step` said, carried forward by the optimizer steps since."""

    def __init__(self) -> None:
        self._said: int | None = None
        self._updates_then: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def set(self, step: int) -> None:
        self._said = step
        self._updates_then.clear()

    def now(self, model: object, updates: int) -> int | None:
        """Call it at each forward, with the number of optimizer steps that the model has had."""
        if self._said is None:
            return None
        return self._said + updates - self._updates_then.setdefault(model, updates)


USER_STEPS = UserSteps()


class GlobalStep:
    """One model's number: from `set_step`, else from the trainer, else from the optimizer."""

    def __init__(self, parameter_ids: Collection[int], optimizers: Callable[[], list[Any]]) -> None:
        self._parameter_ids = parameter_ids
        self._optimizers = optimizers
        self._trainer: Callable[[], Any] = lambda: None
        self._read_after: int | None = None
        # How far the optimizer's count was ahead of this process's, as it is after a resume.
        self._ahead: int | None = None

    def now(self, updates: int, left_out: int, skipped: int, *, exactly: bool) -> int | None:
        """A scaler `left_out` some steps altogether. With those, `skipped` changed no weights."""
        if (step := USER_STEPS.now(self, updates)) is not None:
            return step
        due = updates.bit_count() <= 1 or updates % _REREAD_UPDATES == 0
        if exactly or (due and updates != self._read_after):
            self._read_after = updates
            self._trainer = _calling_trainer() or self._trainer
            counted = self._optimizers_count()
            self._ahead = None if counted is None else counted + skipped - updates - left_out
        if (trainer := self._trainer()) is not None and (step := _count_of(trainer)) is not None:
            return step
        return None if self._ahead is None else self._ahead + updates + left_out

    def _optimizers_count(self) -> int | None:
        """How many updates the optimizers' state has seen, checkpoints included."""
        counts = [
            int(state["step"])
            for optimizer in self._optimizers()
            for parameter, state in optimizer.state.items()
            if id(parameter) in self._parameter_ids and isinstance(state, dict) and "step" in state
        ]
        return max(counts, default=None)


def _calling_trainer() -> "weakref.ref[Any] | None":
    """The outermost of the trainers that are calling us. DeepSpeed's engine counts as one."""
    if not {"transformers", "lightning", "pytorch_lightning", "deepspeed"} & sys.modules.keys():
        return None
    for frame in reversed(list(sites.frames())):
        file, first = frame.f_code.co_filename, frame.f_code.co_varnames[:1]
        if ("trainer" in file or "deepspeed" in file) and first == ("self",):
            if _count_of(trainer := frame.f_locals.get("self")) is not None:
                return weakref.ref(trainer)
    return None


def _count_of(trainer: Any) -> int | None:
    # The engine passes any other name on to the script's module.
    if isinstance(step := getattr(trainer, "__dict__", {}).get("global_steps"), int):
        return step
    for owner in (getattr(trainer, "state", None), trainer):
        if isinstance(step := getattr(owner, "global_step", None), int):
            return step
    return None
