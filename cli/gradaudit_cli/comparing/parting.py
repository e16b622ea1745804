"""Finds the first sample at which a layer of one run is further from the other's than noise.

Any two runs are searched for a large difference that lasts. Where there is a reason to look, at a
resume or where equal runs stop being equal, a short or a small difference counts too.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from gradaudit_cli.comparing.differences import Differences, Pair, Series
from gradaudit_cli.comparing.sameness import Sameness

FEWEST_SAMPLES = 3
# A difference lasts if it has one sign in this many samples in a row.
_LASTING = 5
# Their median must exceed so many times the noise, and a ratio that two seeds seldom reach.
_TIMES_THE_NOISE = 3
_LEAST_RATIOS = {"update_ratio": 1.6, "weight_norm": 1.6, "gradient_norm": 2.5, "loss": 2.0}
# In a single sample, the median layer's update must differ by this much.
_ONCE_TIMES_THE_NOISE, _ONCE_RATIO = 3.5, 1.5
# After equal steps, one layer's update must differ by this ratio, and far more than the others'.
_ALONE_RATIO, _ALONE_TIMES_THE_OTHERS = 1.1, 5
# Where it is certain that they part, any layer counts from this ratio.
_CERTAIN_RATIO = 1.01


@dataclass(frozen=True, slots=True)
class Parting:
    pair: Pair
    # The one that differs most, and how many layers differ over half as much.
    series: Series
    layers: int
    # It is the first sample since the two runs stopped being equal.
    ends_sameness: bool


def first_parting(differences: Differences, same: Sameness) -> Parting | None:
    if same.until is not None and same.ends is None:
        return None
    # The update of the last step with equal gradients may already differ.
    pairs = [each for each in differences.pairs if each.step >= (same.until or 0)]
    pairs = [x for x in pairs if not (x.same_step and x.step < (same.ends or 0))]
    # By the sample at which they begin: how far each series is apart.
    found: dict[int, dict[Series, float]] = {}
    for at, series, size in (
        *_lasting(differences, pairs),
        *_most_layers_at_once(differences, pairs, same),
        *_after_equal_steps(differences, pairs, same),
    ):
        found.setdefault(at, {}).setdefault(series, size)
    if not found:
        return None
    sizes = found[first := min(found)]
    # A changed update is the cause of the rest, and the loss is the last to show it.
    series = max(sizes, key=lambda x: (x.module is not None, x.measure == "update_ratio", sizes[x]))
    alike = (
        x for x, size in sizes.items() if x.measure == series.measure and 2 * size > sizes[series]
    )
    layers = {each.module for each in alike} - {None}
    return Parting(pairs[first], series, len(layers), same.ends is not None and first == 0)


# The sample's number, the series, and how far apart it is.
_Found = Iterator[tuple[int, Series, float]]


def _lasting(differences: Differences, pairs: Sequence[Pair]) -> _Found:
    columns = zip(*(each.differences for each in pairs), strict=True)
    for series, column in zip(differences.series, columns, strict=False):
        least = math.log(_LEAST_RATIOS[series.measure])
        if len([x for x in column if x > least or x < -least]) < FEWEST_SAMPLES:
            continue
        known = [at for at, x in enumerate(column) if not math.isnan(x)]
        values = [column[at] for at in known]
        bound = max(least, _TIMES_THE_NOISE * _noise(values))
        length = min(_LASTING, len(values))
        for start in range(len(values) - length + 1):
            window = values[start : start + length]
            if abs(window[0]) > bound and all(x / window[0] > 0 for x in window):
                sizes = sorted(map(abs, window))
                if sizes[length // 2] > bound and sizes[0] > bound / 2:
                    yield known[start], series, sizes[length // 2]
                    break


def _most_layers_at_once(differences: Differences, pairs: Sequence[Pair], same: Sameness) -> _Found:
    """An optimizer that has lost its state makes other updates for only a few steps."""
    moments = [at for at, x in enumerate(pairs) if x.resumed or (at == 0 and same.ends is not None)]
    for at in moments:
        middles = [_median(differences.of(x, "update_ratio")) for x in pairs[at : at + 20]]
        later = [x for x in middles[1:] if not math.isnan(x)]
        least = math.log(_ONCE_RATIO)
        bound = max(least, _ONCE_TIMES_THE_NOISE * _noise(later))
        if len(later) >= FEWEST_SAMPLES and abs(middles[0]) > bound:
            for series, x in zip(differences.series, pairs[at].differences, strict=True):
                if series.measure == "update_ratio" and x / middles[0] > 0 and abs(x) > least:
                    yield at, series, abs(x)


def _after_equal_steps(differences: Differences, pairs: Sequence[Pair], same: Sameness) -> _Found:
    """Where it is certain that they part, the only question is which layer differs most."""
    certain = same.abruptly or same.bitwise
    if same.ends is None or not pairs or not (certain or pairs[0].same_step):
        return
    least = math.log(_CERTAIN_RATIO if certain else _ALONE_RATIO)
    others = _median([abs(x) for x in differences.of(pairs[0], "update_ratio")])
    for at, (series, x) in enumerate(zip(differences.series, pairs[0].differences, strict=True)):
        if series.module is None or not abs(x) > least:
            continue
        stays = all(each.differences[at] / x > 0.5 for each in pairs[1:4])
        alone = series.measure == "update_ratio" and abs(x) > _ALONE_TIMES_THE_OTHERS * others
        if certain or (alone and stays):
            yield 0, series, abs(x)


def _noise(values: Sequence[float]) -> float:
    """About their standard deviation, from neighbours, so that a trend or a jump is no part."""
    return statistics.median([abs(b - a) for a, b in pairwise(values)] or [0.0])


def _median(values: Sequence[float]) -> float:
    return statistics.median_low([x for x in values if not math.isnan(x)] or [math.nan])
