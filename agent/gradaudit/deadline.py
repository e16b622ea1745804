"""A diagnosis has a deadline, and until then it is not cut short."""

import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_INTERRUPT = getattr(signal, "SIGRTMAX", None)
# When each diagnosis that is under way began.
_diagnoses: list[float] = []
# The signals that have come and are deferred. Ctrl-C also ends every deadline.
_received: Counter[int] = Counter()


class ReplayStopped(BaseException):
    """Ends a replay. It is no `Exception`, so that the script's own handlers let it by."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return 0.0 if _received[signal.SIGINT] else self._end - time.monotonic()

    def check(self) -> None:
        if self.left <= 0:
            ran_out = f"it ran out of its {self.seconds:g} s"
            raise ReplayStopped("it was interrupted" if _received[signal.SIGINT] else ran_out)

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
        _deferred(signal.SIGINT, callable(signal.getsignal(signal.SIGINT))),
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
            stack.enter_context(_deferred(number, callable(signal.getsignal(number))))
        yield


@contextmanager
def _deferred(number: int, wanted: bool) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not (wanted and on_main_thread) or (handler := signal.getsignal(number)) is _note:
        yield
        return
    try:
        signal.signal(number, _note)
        yield
    finally:
        signal.signal(number, handler)
        if _received.pop(number, 0):
            # An event loop has been woken already, and must not be again.
            handler(number, sys._getframe()) if callable(handler) else signal.raise_signal(number)


def _note(number: int, _frame: FrameType | None) -> None:
    _received[number] += 1


def _is_default(number: int) -> bool:
    on_main_thread = threading.current_thread() is threading.main_thread()
    return on_main_thread and signal.getsignal(number) is signal.SIG_DFL
