"""Keeps the streams of one run from holding up the event loop, which all runs share."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

# So many go on in one moment without waiting.
_FREE, _MOMENT_SECONDS = 8, 0.01
# The threads that store and query need the interpreter's lock after each of their statements, and
# a loop that never waits takes it back before they wake. So while they have work, a long line
# moves for this long and then stands still for as long.
_SLICE_SECONDS = 0.02
# That halves its pace, and a shorter line is over in a few seconds anyway.
_LONG_LINE = 4096


class Turns:
    """Under load, gRPC hands the loop one event in each pass, from one queue for all runs.

    When a whole world reports at once, another run's event lies behind all of those. So this line
    takes them in first, which is quick, and moves only in a pass in which nobody has joined it.
    """

    def __init__(self, threads_have_work: Callable[[], bool]) -> None:
        self._threads_have_work = threads_have_work
        self._waiting: deque[tuple[float, asyncio.Future[None]]] = deque()
        self._moment = 0.0
        self._taken = 0
        self._joined = False

    async def wait(self) -> None:
        """First come, first served."""
        now = time.monotonic()
        if now - self._moment > _MOMENT_SECONDS:
            self._moment, self._taken = now, 0
        self._taken += 1
        if self._waiting or self._taken > _FREE:
            loop = asyncio.get_running_loop()
            if not self._waiting:
                loop.call_soon(self._admit)
            self._joined = True
            self._waiting.append((now, turn := loop.create_future()))
            await turn

    @property
    def delay(self) -> float:
        """For how many seconds the first in line has waited."""
        return time.monotonic() - self._waiting[0][0] if self._waiting else 0.0

    def _admit(self, moving_since: float | None = None) -> None:
        loop, now = asyncio.get_running_loop(), time.monotonic()
        moving_since = moving_since or now
        long = len(self._waiting) > _LONG_LINE
        if long and now - moving_since > _SLICE_SECONDS and self._threads_have_work():
            loop.call_later(_SLICE_SECONDS, self._admit)
            return
        joined, self._joined = self._joined, False
        if not joined:
            _, turn = self._waiting.popleft()
            if not turn.cancelled():
                turn.set_result(None)
        if self._waiting:
            loop.call_soon(self._admit, moving_since)
