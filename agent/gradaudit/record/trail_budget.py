"""How much of the script's own work the trail may record."""

import math
import time
from collections import Counter

# So many operations of each stretch of the step are recorded whatever they cost.
ALWAYS_RECORDED = 32
# Beyond those, recording may take this share of the run's time, after a first allowance.
_SHARE = 0.005
_FIRST_SECONDS = 0.5
_SECONDS_PER_OPERATION = 35e-6
# As measured in a script that makes 100 small all-reduces a step.
_MORE_FOR_A_COLLECTIVE = 250e-6
_COPIED_BYTES_PER_SECOND = 2e9
# A stretch that was too long this often in a row, as a simulator's is, is tried only now and then.
_OVERRUNS = 2
_RETRY_EVERY = 32
_STRETCHES_IN_FULL = 64


class TrailBudget:
    def __init__(self) -> None:
        self._seconds = _FIRST_SECONDS
        self._counted_at = time.monotonic()
        self._overruns: Counter[str] = Counter()
        self._began: dict[str, float] = {}
        self._stretch = ""
        self._operations = 0.0
        self._most_operations = math.inf
        self._in_full = 0

    def begin(self, stretch: str) -> bool:
        """Return whether to record this stretch of the step at all."""
        if self._stretch:
            self._overruns[self._stretch] = 0
        now = time.monotonic()
        self._seconds = min(_FIRST_SECONDS, self._seconds + (now - self._counted_at) * _SHARE)
        self._counted_at, self._operations = now, 0
        self._in_full -= self._in_full > 0
        overruns = self._overruns[stretch]
        wanted = overruns < _OVERRUNS or overruns % _RETRY_EVERY == 0 or self._in_full > 0
        self._most_operations = math.inf
        if overruns >= _OVERRUNS:  # A try ends once it has cost more than a step can afford.
            earned = (now - self._began[stretch]) * _SHARE
            self._most_operations = ALWAYS_RECORDED + earned / _SECONDS_PER_OPERATION
        self._began[stretch] = now
        self._overruns[stretch] += 1
        self._stretch = stretch if wanted else ""
        return wanted

    def spend(self, operations: float, copied_bytes: int = 0, *, collective: bool = False) -> bool:
        """Return whether recording may go on."""
        operations += copied_bytes / _COPIED_BYTES_PER_SECOND / _SECONDS_PER_OPERATION
        self._operations += operations
        if self._operations > ALWAYS_RECORDED and not self._in_full:
            self._seconds -= operations * _SECONDS_PER_OPERATION
            self._seconds -= collective * _MORE_FOR_A_COLLECTIVE
            if self._seconds < 0 or self._operations > self._most_operations:
                self._stretch = ""
                return False
        return True

    def lift(self) -> None:
        """A fault was born off the record. Such faults recur, so record the next steps whole."""
        self._in_full = _STRETCHES_IN_FULL
