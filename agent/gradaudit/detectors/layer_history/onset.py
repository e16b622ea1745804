"""The layer whose weights or updates left their own trend first, and stayed out."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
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
# Of a gradual growth: a layer that has come no further is still on its trend.
_STILL_IN = 0.03
# Of the logarithm: by how much a layer's updates must jump, and stay.
_LARGER = math.log(5)
# Of the average pace since a departure. Weights that grow in a straight line fall below it.
_KEPT_PACE = 0.7


class _Departure(NamedTuple):
    step: int
    layer: str
    growth: float


def find_onset(series: Series, before: int) -> Onset | None:
    """None also if layers that have nothing in common left together."""
    for sign in (1, -1):  # Weights that grow, and then weights that shrink.
        found = []
        for number, layer in enumerate(series.layers):
            points = [(s, sign * x) for s, x in _logs(series, number, "weight_norm") if s <= before]
            if departure := _departure(layer, points):
                found.append(departure)
        if sign > 0:
            found += _gradual(series, before, {each.layer for each in found})
        if max((each.growth for each in found), default=0.0) >= _GROWN:
            return _first_of(found, series, "weight_norm")
    found = list(_larger_updates(series, before))
    return _first_of(found, series, "update_ratio") if found else None


def runs_away(series: Series, layer: int) -> float:
    """By what factor its weights have grown since they left their trend, unless they slow down."""
    points = _logs(series, layer, "weight_norm")
    if (departure := _departure("", points)) is None:
        return 0.0
    (earlier, then), (step, now) = points[-2:]
    start = max(each for each, _ in points if each < departure.step)
    keeps_up = (now - then) / max(1, step - earlier) > _KEPT_PACE * departure.growth / (
        step - start
    )
    return math.exp(departure.growth) if keeps_up else 0.0


def _logs(series: Series, layer: int, measure: str) -> list[tuple[int, float]]:
    pairs = zip(series.steps, series.of(layer, measure), strict=True)
    return [(step, math.log(value)) for step, value in pairs if 0 < value < math.inf]


def _first_of(found: list[_Departure], series: Series, measure: str) -> Onset | None:
    lead = max(each.growth for each in found)
    notable = [each for each in found if each.growth > min(_GROWN, _SHARE_OF_THE_LEAD * lead)]
    first = min(each.step for each in notable)
    paths = [each.layer.split(".") for each in notable if each.step == first]
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    module = ".".join(names[0] for names in shared)
    inside = [each for each in series.layers if f"{each}.".startswith(f"{module}.")]
    if not module or len(inside) > len(series.layers) / 2:
        return None
    return Onset(module=module, step=first, measure=measure)


def _against_the_median(
    series: Series, before: int, logs: list[dict[int, float]]
) -> Iterator[tuple[str, dict[int, float], list[int], list[float]]]:
    """Each layer with its own values, their steps, and by how much they exceed the median's."""
    known = {s: [each[s] for each in logs if s in each] for s in series.steps if s <= before}
    common = {step: statistics.median_low(each) for step, each in known.items() if each}
    for layer, own in zip(series.layers, logs, strict=True):
        steps = [step for step in common if step in own]
        yield layer, own, steps, [own[step] - common[step] for step in steps]


def _gradual(series: Series, before: int, sudden: set[str]) -> Iterator[_Departure]:
    """Weights that outgrow the others' and do not slow down, with no one step at which it began."""
    logs = [_logs(series, number, "weight_norm") for number in range(len(series.layers))]
    grown = [{step: size - each[0][1] for step, size in each} for each in logs]
    for layer, own, steps, lead in _against_the_median(series, before, grown):
        if layer in sudden or len(steps) <= _FEWEST or (growth := lead[-1] - min(lead)) < _GROWN:
            continue
        start = max(at for at, each in enumerate(lead) if each <= min(lead) + _STILL_IN * growth)
        if start < len(steps) - _FEWEST and own[steps[-1]] - own[steps[start]] > _GROWN:
            middle = (start + len(steps) - 1) // 2
            early, late = (
                (lead[b] - lead[a]) / max(1, steps[b] - steps[a])
                for a, b in ((start, middle), (middle, -1))
            )
            if late > _KEPT_PACE * early:
                yield _Departure(steps[start + 1], layer, growth)


def _larger_updates(series: Series, before: int) -> Iterator[_Departure]:
    """Against the median layer's, so that a schedule which moves them all is no onset."""
    logs = [dict(_logs(series, number, "update_ratio")) for number in range(len(series.layers))]
    for layer, own, steps, values in _against_the_median(series, before, logs):
        lowest_after = list(itertools.accumulate(reversed(values), min))[::-1]
        for at in range(_FEWEST + 2, len(values) - 2):
            recent = slice(max(0, at - _TREND_SAMPLES), at)
            rise = lowest_after[at] - max(values[recent])
            usual = statistics.median(map(own.__getitem__, steps[recent]))
            if rise > _LARGER and own[steps[at]] - usual > _LARGER:
                yield _Departure(steps[at], layer, rise)
                break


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
