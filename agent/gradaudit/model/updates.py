"""The optimizer steps that a model has had."""

import functools
import inspect
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.optim import Optimizer

from gradaudit.sites import Stack, owner_of


class Update(NamedTuple):
    optimizer: "weakref.ref[Optimizer]"
    stack: Stack
    # The step whose gradients it applied.
    step: int
    time: float
    # The optimizer is the script's own code.
    by_the_script: bool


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
        own = is_the_scripts_own(optimizer)
        self.last = Update(weakref.ref(optimizer), stack, step, time.time(), own)

    def note_undone(self) -> None:
        self.dropped += 1

    def note_left_out(self, step: int) -> None:
        """A scaler has not called `step()` at all."""
        self.left_out += step != self._last_left_out and (not self.last or self.last.step != step)
        self._last_left_out = step


def is_the_scripts_own(optimizer: Optimizer) -> bool:
    return _is_users_function(type(optimizer).step)


@functools.lru_cache(maxsize=64)
def _is_users_function(function: Callable[..., Any]) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and owner_of(code.co_filename) == "user"
