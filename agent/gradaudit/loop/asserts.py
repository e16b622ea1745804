"""Operations that refuse a NaN by an assert on the device, after which nothing there can be read.

Such an operation gets a finite input in place of a NaN, and that is noticed with no wait. Once the
value has been diagnosed the operation gets it after all, so the job ends as it would have.
"""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradaudit.hooks.operations import harmless_call
from gradaudit.hooks.route import handle
from gradaudit.measure.transfer import Transfer
from gradaudit.sites import Stack

# Each holds its input, so beyond this many the oldest is waited for.
_MOST = 8


class Suspended(NamedTuple):
    total: Transfer
    call: tuple[Callable[..., Any], Any, Any]
    stack: Stack


class Asserts:
    def __init__(self, diagnose: Callable[[Tensor, str, Stack], object]) -> None:
        self._diagnose = diagnose
        self.waiting: deque[Suspended] = deque()

    def call(self, stack: Stack, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result, total = harmless_call(function, args, kwargs)
        handle(self._note, total, (function, args, kwargs), stack)
        return result

    def _note(self, total: Tensor, call: Any, stack: Stack) -> None:
        self.waiting.append(Suspended(Transfer([total], (), total.device), call, stack))
        while self.waiting and (len(self.waiting) > _MOST or self.waiting[0].total.has_arrived()):
            self.judge([self.waiting.popleft()])

    def take(self) -> list[Suspended]:
        taken, self.waiting = list(self.waiting), deque()
        return taken

    def settle(self) -> None:
        self.judge(self.take())

    def judge(self, calls: Sequence[Suspended]) -> None:
        tripped = (each for each in calls if not math.isfinite(each.total.read()[0][0]))
        if suspended := next(tripped, None):
            self.waiting.clear()
            function, args, kwargs = suspended.call
            self._diagnose(args[0], function.__name__, suspended.stack)
            with torch.no_grad(), contextlib.suppress(RuntimeError):
                function(*args, **kwargs)
