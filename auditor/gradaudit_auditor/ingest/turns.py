"""Keeps the streams of one run from holding up the event loop, which all runs share."""

import asyncio
import time
from collections import deque

# So many go on in one moment without waiting.
_FREE, _MOMENT_SECONDS = 32, 0.01
_PER_PASS = 16
# The threads that store and query need the interpreter's lock after each of their statements, and
# a loop that never sleeps takes it back before they wake.
_BREATH_SECONDS = 0.0005


class Turns:
    """A query or a commit takes many passes of the loop.

    When a whole world reports at once, each pass would otherwise last as long as all its batches.
    """

    def __init__(self) -> None:
        self._waiting: deque[tuple[float, asyncio.Future[None]]] = deque()
        self._moment = 0.0
        self._taken = 0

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
            self._waiting.append((now, turn := loop.create_future()))
            await turn

    @property
    def delay(self) -> float:
        """For how many seconds the first in line has waited."""
        return time.monotonic() - self._waiting[0][0] if self._waiting else 0.0

    def _admit(self) -> None:
        time.sleep(_BREATH_SECONDS)
        for _ in range(min(_PER_PASS, len(self._waiting))):
            _, turn = self._waiting.popleft()
            if not turn.cancelled():
                turn.set_result(None)
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._admit)
