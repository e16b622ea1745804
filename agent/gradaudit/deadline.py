"""A diagnosis has a deadline, and until then it is not cut short."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_INTERRUPT = getattr(signal, "SIGRTMAX", None)
# When each diagnosis that is under way began.
_diagnoses: list[float] = []


class ReplayStopped(BaseException):
    """Ends a replay. It is no `Exception`, so that the script's own handlers let it by."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self._end - time.monotonic()

    def check(self) -> None:
        if self.left <= 0:
            raise ReplayStopped(f"it ran out of its {self.seconds:g} s")

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Also interrupt Python code that runs no tensor operation, and sleeps."""
        self.check()
        if _INTERRUPT is None or not _is_default(_INTERRUPT) or self.left > 86_400:
            yield
            return
        target = (threading.get_ident(), _INTERRUPT)
        timer = threading.Timer(self.left + 0.05, signal.pthread_kill, target)
        timer.daemon = True
        armed = True

        def interrupt(_number: int, _frame: FrameType | None) -> None:
            if armed:
                self.check()

        signal.signal(_INTERRUPT, interrupt)
        timer.start()
        try:
            yield
        finally:
            armed = False
            timer.cancel()
            timer.join()
            signal.signal(_INTERRUPT, signal.SIG_DFL)


def is_diagnosing() -> bool:
    """For the reporter's thread, which tells the auditor why this rank is late."""
    return bool(_diagnoses)


@contextmanager
def diagnosing() -> Iterator[None]:
    """When a peer crashes, torchrun sends SIGTERM and allows 30 s. Use them, then obey.

    It signals the rank's whole group. That kills the loader's workers, at which the loader's
    handler of SIGCHLD raises.
    """
    with (
        _deferred(signal.SIGCHLD, callable(signal.getsignal(signal.SIGCHLD))),
        _deferred(signal.SIGTERM, _is_default(signal.SIGTERM)),
    ):
        _diagnoses.append(time.monotonic())
        try:
            yield
        finally:
            _diagnoses.pop()


@contextmanager
def signals_deferred() -> Iterator[None]:
    """The script's handlers run after a replay, where what they print and save is not dropped."""
    with ExitStack() as stack:
        for number in signal.valid_signals():
            handler = signal.getsignal(number)
            own = callable(handler) and handler is not signal.default_int_handler
            stack.enter_context(_deferred(number, own))
        yield


@contextmanager
def _deferred(number: int, wanted: bool) -> Iterator[None]:
    if not wanted or threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    handler = signal.signal(number, lambda number, _frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(number, handler)
        if received and callable(handler):  # An event loop has been woken already.
            handler(number, sys._getframe())
        elif received:
            signal.raise_signal(number)


def _is_default(number: int) -> bool:
    on_main_thread = threading.current_thread() is threading.main_thread()
    return on_main_thread and signal.getsignal(number) is signal.SIG_DFL
