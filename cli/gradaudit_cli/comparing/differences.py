"""Two runs' samples side by side, each value as the logarithm of their ratio."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradaudit_auditor.correlate.layers import MEASURES
from gradaudit_cli.comparing.trace import Trace, shared_layers

# Stands for the ratio of anything to 0.
_FURTHEST = math.log(1e6)


class Series(NamedTuple):
    # None for the loss.
    module: str | None
    measure: str


@dataclass(frozen=True, slots=True)
class Pair:
    """A sample of each run, from the same step or the nearest one."""

    step: float
    same_step: bool
    # Either run was resumed here.
    resumed: bool
    samples: tuple[Sequence[float], Sequence[float]]
    # By series. NaN where either is not known.
    differences: list[float]


class Differences:
    def __init__(self, one: Trace, other: Trace) -> None:
        layers = shared_layers(one, other)
        self.layers = len(layers)
        self._columns = {
            Series(name, measure): (one.column(measure, ours), other.column(measure, theirs))
            for name, (ours, theirs) in layers.items()
            for measure in MEASURES
        }
        self._columns[Series(None, "loss")] = one.column("loss"), other.column("loss")
        self.series = list(self._columns)
        self.pairs: list[Pair] = []
        resumes = {step for step in (*one.starts, *other.starts) if step}
        for ours, theirs, step in _matched(one.steps, other.steps, resumes):
            a, b = one.samples[ours], other.samples[theirs]
            logs = [log_ratio(a[x], b[y]) for x, y in self._columns.values()]
            same_step = one.steps[ours] == other.steps[theirs]
            self.pairs.append(Pair(step, same_step, step in resumes, (a, b), logs))

    def of(self, pair: Pair, measure: str) -> list[float]:
        """By layer."""
        return pair.differences[MEASURES.index(measure) : -1 : len(MEASURES)]

    def values(self, pair: Pair, series: Series) -> tuple[float, float]:
        ours, theirs = self._columns[series]
        return pair.samples[0][ours], pair.samples[1][theirs]


def log_ratio(one: float, other: float) -> float:
    if 0 < one < math.inf and 0 < other < math.inf:
        return math.log(other / one)
    if one == other:
        return 0.0
    both_known = 0 <= one < math.inf and 0 <= other < math.inf
    return math.copysign(_FURTHEST, other - one) if both_known else math.nan


def _matched(
    ours: list[float], theirs: list[float], resumes: set[float]
) -> list[tuple[int, int, float]]:
    """The numbers of the samples that are each other's nearest, and of those at a resume."""
    found = {}
    for at, step in enumerate(ours):
        if _nearest(ours, theirs[match := _nearest(theirs, step)]) == at:
            found[at, match] = max(step, theirs[match])
    # Past either run's last sample, the nearest one may be far off.
    first, last = max(ours[0], theirs[0]), min(ours[-1], theirs[-1])
    found = {
        (a, b): step
        for (a, b), step in found.items()
        if first <= step and (ours[a] == theirs[b] or step <= last)
    }
    found |= {(_nearest(ours, x), _nearest(theirs, x)): x for x in resumes if first <= x <= last}
    return sorted(((a, b, step) for (a, b), step in found.items()), key=lambda each: each[2])


def _nearest(steps: list[float], step: float) -> int:
    after = bisect.bisect_left(steps, step)
    near = range(max(0, after - 1), min(len(steps), after + 1))
    return min(near, key=lambda at: abs(steps[at] - step))
