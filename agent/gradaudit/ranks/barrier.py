"""On a faulty step, ranks meet in the c10d store so that none exits while an origin diagnoses."""

import time
from collections import Counter
from typing import Any

from gradaudit.deadline import Deadline
from gradaudit.torch_internals.distributed import default_store, has_process_group

# How long ranks wait for a peer that shows no sign of coming, as one that has joined never does.
_GRACE_SECONDS = 2.0
# Beyond the diagnosis deadline, an origin needs this long to store its finding.
_MARGIN_SECONDS = 3.0


class StoreBarrier:
    """Every call survives a lost store: ranks then simply do not wait for each other."""

    def __init__(self, key: str, size: int) -> None:
        self._key = f"gradaudit/{key}"
        self._size = size
        self._alone: Counter[str] | None = None if has_process_group() else Counter()

    def arrive(self, *, diagnosing: bool) -> None:
        if diagnosing:
            self.add("diagnosing")
        self.add("arrived")

    def done(self) -> None:
        self.add("done")

    def wait(self, diagnose_seconds: float, *, for_all: bool = True) -> None:
        deadline = Deadline(diagnose_seconds + _MARGIN_SECONDS)
        grace = Deadline(_GRACE_SECONDS if for_all else 0)
        pause = 0.002 + self._size / 20_000
        while deadline.left > 0:
            gathered = grace.left <= 0 or not 0 < self.add("arrived", 0) < self._size
            if gathered and self.add("done", 0) >= self.add("diagnosing", 0):
                return
            time.sleep(pause)
            pause = min(2 * pause, 0.05 + self._size / 10_000)

    def settle(self, proposal: bool) -> bool:
        """The first rank's proposal, so that one which gave up waiting binds those that follow."""
        try:
            store: Any = default_store()
            return bool(store.compare_set(f"{self._key}/outcome", "", str(proposal)) == b"True")
        except (RuntimeError, ValueError):
            return False

    def add(self, counter: str, amount: int = 1) -> int:
        if self._alone is not None:
            self._alone[counter] += amount
            return self._alone[counter]
        try:
            store: Any = default_store()
            return int(store.add(f"{self._key}/{counter}", amount))
        except (RuntimeError, ValueError):
            return 0
