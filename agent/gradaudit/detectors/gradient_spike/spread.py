"""How far a run's gradient norm usually strays, and whether one norm lies beyond that."""

import heapq
import itertools
import math
import statistics
from collections import deque

_WARM_UP = 8
WINDOW = 64
_LEVEL_STEPS = 16
# A spike is this many times the level, and this many times the window's largest norm.
_LEAST_RATIO = 4.0
ABOVE_RECENT = 3.0
# While the window is shorter than this, its spread is not trusted.
SETTLED = 24
_UNSETTLED_RATIO = 100.0
# In deviations of the logarithm. A norm that the run has often had must lie further out.
_DEVIATIONS = 8.0
_DEVIATIONS_IF_SEEN = 16.0
_OFTEN = 3
# However wide the spread, this many times the largest norm of the run is a spike.
_ABOVE_ALL = 30.0
# One of many layers strays further by chance: on real text, by 14 deviations. So it needs this
# many, or else to be this many times its largest norm of the run.
_DEVIATIONS_OF_A_LAYER = 24.0
_ABOVE_ALL_OF_A_LAYER = 10.0
# A run has converged when its loss and its norm are this many times smaller than they have been.
CONVERGED = 30.0
_AS_BEFORE = 5.0
_SMALLEST = 1e-30


class Spread:
    def __init__(self) -> None:
        self.norms: deque[float] = deque(maxlen=WINDOW)
        # Three times the latest norm. Nearly every step stays below it, and needs no closer look.
        self.ceiling = math.inf
        # A heap of the largest norms of the whole run.
        self._largest = [0.0] * _OFTEN
        # The scale of a task that has been seen to recur.
        self._recurring = 0.0

    def add(self, norm: float) -> None:
        self.norms.append(norm)
        self.ceiling = ABOVE_RECENT * norm
        if norm > self._largest[0]:
            heapq.heapreplace(self._largest, norm)

    def allow(self, norm: float) -> None:
        """Norms of this scale belong to the run, however rarely they come."""
        self._recurring = max(self._recurring, norm)

    def level(self) -> float:
        return statistics.median(itertools.islice(reversed(self.norms), _LEVEL_STEPS))

    def is_spike(self, norm: float) -> bool:
        norms = self.norms
        if len(norms) < _WARM_UP or norm <= self.ceiling:
            return False
        if norm <= ABOVE_RECENT * max(self._recurring, *norms) or not (level := self.level()):
            return False
        ratio, above_all = norm / level, norm > _ABOVE_ALL * max(self._largest)
        if len(norms) < SETTLED:
            return above_all and ratio > _UNSETTLED_RATIO
        seen = norm < ABOVE_RECENT * self._largest[0]
        bound = self._deviation() * (_DEVIATIONS_IF_SEEN if seen else _DEVIATIONS)
        return above_all or (ratio > _LEAST_RATIO and math.log(ratio) > bound)

    def is_clear_spike(self, norm: float, times_the_largest: float) -> bool:
        """The stricter test for a layer or the loss."""
        if norm <= ABOVE_RECENT * max(self._recurring, *self.norms):
            return False
        new = times_the_largest > _ABOVE_ALL_OF_A_LAYER
        bound = self._deviation() * (_DEVIATIONS if new else _DEVIATIONS_OF_A_LAYER)
        far = norm / self.level() > _LEAST_RATIO and math.log(norm / self.level()) > bound
        return far or self.is_beyond_doubt(times_the_largest)

    @staticmethod
    def is_beyond_doubt(times_the_largest: float) -> bool:
        return times_the_largest > _ABOVE_ALL

    def has_converged_from(self, norm: float) -> bool:
        """Whether the level has fallen to near 0, from norms of about this size."""
        largest = max(self._largest)
        return norm < _AS_BEFORE * largest and CONVERGED * self.level() < largest

    def is_a_task(self, norm: float) -> bool:
        """Whether the norm is raised, to no more than a task that recurs raises it."""
        return norm <= ABOVE_RECENT * self._recurring and norm > ABOVE_RECENT * self.level()

    def _deviation(self) -> float:
        """From the changes between steps, so that a trend does not count as spread."""
        logs = (math.log(max(each, _SMALLEST)) for each in self.norms)
        changes = sorted(abs(b - a) for a, b in itertools.pairwise(logs))
        # Of normal values' differences, four in five are below 1.81 deviations.
        return changes[len(changes) * 4 // 5] / 1.81
