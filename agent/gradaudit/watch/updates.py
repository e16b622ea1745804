"""The optimizer steps that a model has had."""

import time
import weakref
from dataclasses import dataclass

from torch.optim import Optimizer

from gradaudit.sites import Stack


@dataclass(frozen=True, slots=True)
class Update:
    optimizer: "weakref.ref[Optimizer]"
    stack: Stack
    # The step whose gradients it applied.
    step: int
    time: float


class Updates:
    def __init__(self) -> None:
        self.last: Update | None = None
        # The calls of `step()`. Several optimizers may share a step, and it counts once.
        self.count = 0
        # Steps that the optimizer's state did not count: dropped ones, and a scaler's.
        self.dropped = self.left_out = 0
        self._last_left_out: int | None = None

    def note(self, optimizer: Optimizer, stack: Stack, step: int, *, applied: bool) -> None:
        if self.last is None or self.last.step != step:
            self.count += 1
            self.dropped += not applied
        self.last = Update(weakref.ref(optimizer), stack, step, time.time())

    def note_left_out(self, step: int) -> None:
        """A scaler has not called `step()` at all."""
        self.left_out += step != self._last_left_out and (not self.last or self.last.step != step)
        self._last_left_out = step
