"""The layer whose weights left their own trend first, and stayed out."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from gradaudit.detectors.layer_history.series import Series
from gradaudit_protos.v1.ingest_pb2 import Onset

# A trend is the fastest change over this many samples, and no fewer than the second.
_TREND_SAMPLES, _FEWEST = 8, 4
_TIMES_THE_TREND = 5.0
# Of the logarithm. A layer that has grown by less has not left anything.
_STIRRED, _GROWN = math.log(1.2), math.log(3)
# What the first sample out must show, so that rounding in a resting layer is no onset.
_FIRST_MOVE = 0.005
_SHARE_OF_THE_LEAD = 0.25


class _Departure(NamedTuple):
    step: int
    layer: str
    growth: float


def find_onset(series: Series, before: int) -> Onset | None:
    """None also if layers that have nothing in common left together."""
    found = []
    for number, layer in enumerate(series.layers):
        pairs = zip(series.steps, series.of(number, "weight_norm"), strict=True)
        points = [(s, math.log(norm)) for s, norm in pairs if s <= before and 0 < norm < math.inf]
        if departure := _departure(layer, points):
            found.append(departure)
    lead = max((each.growth for each in found), default=0.0)
    if lead < _GROWN:
        return None
    notable = [each for each in found if each.growth > _SHARE_OF_THE_LEAD * lead]
    first = min(each.step for each in notable)
    paths = [each.layer.split(".") for each in notable if each.step == first]
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    module = ".".join(names[0] for names in shared)
    inside = [each for each in series.layers if f"{each}.".startswith(f"{module}.")]
    if not module or len(inside) > len(series.layers) / 2:
        return None
    return Onset(module=module, step=first, measure="weight_norm")


def _departure(layer: str, points: Sequence[tuple[int, float]]) -> _Departure | None:
    if len(points) < _FEWEST or points[-1][1] - min(size for _, size in points) < _STIRRED:
        return None
    slopes = [(b - a) / max(1, t - s) for (s, a), (t, b) in itertools.pairwise(points)]
    for last_in in range(_FEWEST, len(points) - 2):
        start, size = points[last_in]
        trend = max(map(abs, slopes[max(0, last_in - _TREND_SAMPLES) : last_in]))
        later = points[last_in + 1 :]
        bound, growth = _TIMES_THE_TREND * trend, later[-1][1] - size
        if later[0][1] - size < _FIRST_MOVE or growth < _STIRRED:
            continue
        # It left at once, is out still, and the growth is this departure's and no later one's.
        stayed = all(now - size > bound * (step - start) for step, now in later)
        pace = max(slopes[last_in : last_in + 2]) > 0.2 * growth / (later[-1][0] - start)
        if stayed and pace:
            return _Departure(later[0][0], layer, growth)
    return None
