"""The optimizer steps that a model has had."""

import weakref
from collections import deque
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from gradaudit.sites import Stack

_RECENT = 24


class Update(NamedTuple):
    optimizer: "weakref.ref[Optimizer]"
    stack: Stack
    # The step whose gradients it applied.
    step: int
    time: float
    # The optimizer is the script's own code.
    by_the_script: bool
    # The learning rate of each of its first groups.
    rates: list[object]
    # The id of the optimizer's state, which `load_state_dict` replaces, and its size before.
    state: int
    state_size: int


def rate_as_number(rate: object) -> float | None:
    """None for a tensor on an accelerator: reading it would wait for the device."""
    if isinstance(rate, Tensor):
        return float(rate) if rate.is_cpu and rate.numel() == 1 else None
    return float(rate) if isinstance(rate, int | float) else None


class Updates:
    def __init__(self) -> None:
        self.last: Update | None = None
        # The calls of `step()`. Several optimizers may share a step, and it counts once.
        self.count = 0
        # Steps that the optimizer's state did not count: dropped ones, and a scaler's.
        self.dropped = self.left_out = 0
        self._last_left_out: int | None = None
        self._recent: deque[Update] = deque(maxlen=_RECENT)

    def note(self, update: Update, applied: bool) -> None:
        if self.last is None or self.last.step != update.step:
            self.count += 1
            self.dropped += not applied
        self.last = update
        self._recent.append(update)

    def note_left_out(self, step: int) -> None:
        """A scaler has not called `step()` at all."""
        self.left_out += step != self._last_left_out and (not self.last or self.last.step != step)
        self._last_left_out = step

    def recent(self) -> list[Update]:
        """Up to `last`, which a late verdict sets back."""
        ends = (at + 1 for at, each in enumerate(self._recent) if each is self.last)
        return list(self._recent)[: next(ends, 0)]
