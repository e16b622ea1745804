"""Keeps the streams of one run from holding up the event loop, which all runs share."""

import asyncio
import time
from collections import deque

# So many go on in one moment without waiting.
_FREE, _MOMENT_SECONDS = 8, 0.01


class Turns:
    """Under load, gRPC hands the loop one event in each pass, from one queue for all runs.

    When a whole world reports at once, another run's event lies behind all of those. So this line
    takes them in first, which is quick, and moves only in a pass in which nobody has joined it.
    """

    def __init__(self) -> None:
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

    def _admit(self) -> None:
        joined, self._joined = self._joined, False
        if not joined:
            _, turn = self._waiting.popleft()
            if not turn.cancelled():
                turn.set_result(None)
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._admit)
