"""Step numbers as the user's logs and checkpoints have them."""

import struct
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradaudit import sites
from gradaudit.hooks import live
from gradaudit.measure import transfer
from gradaudit.measure.readings import Readings
from gradaudit.measure.transfer import gather
from gradaudit.model.updates import Updates

# An optimizer's count is read ever more rarely, down to this, and counted on in between.
_REREAD_UPDATES = 1024


class UserSteps:
    """What `set_step` said, carried forward by the optimizer steps since."""

    def __init__(self) -> None:
        self.said: int | None = None
        self._updates_then: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def set(self, step: int) -> None:
        self.said = step
        self._updates_then.clear()

    def now(self, model: object, updates: int) -> int | None:
        """Call it at each forward, with the number of optimizer steps that the model has had."""
        if self.said is None:
            return None
        return self.said + updates - self._updates_then.setdefault(model, updates)


USER_STEPS = UserSteps()


class GlobalStep:
    """One model's number: from `set_step`, else from the trainer, else from the optimizer."""

    def __init__(self, parameters: Sequence[Tensor], readings: Readings) -> None:
        self._parameters, self._readings = parameters, readings
        self._trainer: Callable[[], Any] | None = None
        self._next_read = 0
        # Those that have updated the model. Until one has, any may be about to.
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        # How far the optimizer's count was ahead of this process's, as it is after a resume.
        self._ahead: int | None = None
        # What `set_step` or the trainer last said.
        self.told: int | None = None

    def now(self, updates: Updates, *, exactly: bool = False) -> int | None:
        """`exactly` reads the optimizer's count at once, which may wait for the device."""
        count = updates.count
        if USER_STEPS.said is not None:
            self.told = USER_STEPS.now(self, count)
            return self.told
        if exactly or count >= self._next_read:
            self._next_read = count + min(max(1, count), _REREAD_UPDATES)
            self._trainer = _calling_trainer() or self._trainer
            self._read_count(updates.dropped - count, exactly)
        self.told = None if self._trainer is None else _count_of(self._trainer())
        if self.told is not None or self._ahead is None:
            return self.told
        return self._ahead + count + updates.left_out

    def earlier(self, updates: Updates) -> int | None:
        """As `now` was when `updates` and `told` had the values that they have been given."""
        if self.told is not None or self._ahead is None:
            return self.told
        return self._ahead + updates.count + updates.left_out

    def _read_count(self, offset: int, at_once: bool) -> None:
        """Of the updates that the optimizers' state has seen, checkpoints included."""
        ids = set(map(id, self._parameters))
        own = [getattr(each, "state", {}) for each in self.optimizers or live.optimizers()]
        states = [each for table in own for key, each in table.items() if id(key) in ids]
        counts = [each["step"] for each in states if isinstance(each, dict) and "step" in each]
        far = [n for n in counts if isinstance(n, Tensor) and n.device.type not in transfer.HOSTS]

        def note(read: list[bytes]) -> None:
            self._ahead = int(struct.unpack("f", read[0])[0]) + offset

        if not far:
            self._ahead = max(map(int, counts)) + offset if counts else None
        elif at_once:
            self._ahead = int(gather(far, far[0].device).max()) + offset
        else:
            self._readings.ask([gather(far, far[0].device).max().float().view(1)], note)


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
