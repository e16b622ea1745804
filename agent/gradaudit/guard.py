"""The one place where an error inside the agent stops, so that it never reaches training."""

import inspect
import logging
import signal
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger("gradaudit")


class Errors:
    """Counts the agent's own errors, and logs the first."""

    def __init__(self) -> None:
        self.count = 0
        self.on_first: Callable[[], None] | None = None
        self.on_device_failure: Callable[[], None] = lambda: None

    def absorb(self) -> None:
        self.count += 1
        if self.count == 1:
            log.exception("gradaudit: internal error; training goes on, further ones are counted")
            if self.on_first is not None:
                guard(self.on_first)


ERRORS = Errors()


def from_signal_handler(error: BaseException) -> bool:
    """A script's handler, for preemption say, can raise in the agent's code as in any other."""
    codes = set()
    for handler in filter(callable, map(signal.getsignal, signal.valid_signals())):
        function = getattr(handler, "func", handler)
        method = inspect.getattr_static(function, "__call__")
        codes |= {getattr(each, "__code__", None) for each in (function, method)}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def guard(function: Callable[..., T], *args: Any) -> T | None:
    try:
        return function(*args)
    except Exception as error:
        absorb(error)
        return None


def absorb(error: Exception) -> None:
    """Call it while the error is being handled."""
    if from_signal_handler(error):
        raise error
    if type(error).__name__ == "AcceleratorError" or str(error).startswith("CUDA error"):
        ERRORS.on_device_failure()
    elif not is_out_of_memory(error):
        ERRORS.absorb()


def is_out_of_memory(error: BaseException) -> bool:
    return type(error).__name__ == "OutOfMemoryError"
