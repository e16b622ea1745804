"""Lines up two runs by their weights, where one has lost its step number.

A resume that loses its optimizer's state often loses its count with it, and begins at step 0.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from gradaudit_cli.comparing.trace import Trace, shared_layers
from gradaudit_cli.norm_points import measured_norms

# Of the logarithms of the layers' weight norms.
_SAME_WEIGHTS = 1e-6
# Weights must lie this many times closer to the other run's path than to its start.
_CLOSER = 10
# With fewer layers, another seed's weights may lie on that path by chance.
_ENOUGH_LAYERS = 3
_MOST_LAYERS = 64


class Place(NamedTuple):
    step: float
    # Otherwise it was estimated between two samples.
    exact: bool


def place_of_start(lost: Trace, other: Trace) -> Place | None:
    """The later step of `other` whose weights `lost` began with, if it counts from 0 instead."""
    if lost.steps[0] != 0:
        return None
    layers = [
        (lost.column("weight_norm", ours), other.column("weight_norm", theirs))
        for ours, theirs in shared_layers(lost, other).values()
    ]
    # Frozen layers tell nothing, and a few dozen of the others are enough.
    layers = [
        (ours, theirs)
        for ours, theirs in layers
        if 0 < lost.samples[0][ours] < math.inf
        and other.samples[0][theirs] != other.samples[-1][theirs]
    ]
    layers = layers[:: len(layers) // _MOST_LAYERS + 1]
    start = [math.log(lost.samples[0][ours]) for ours, _ in layers]
    path = [[_log(sample[theirs]) for _, theirs in layers] for sample in other.samples]
    distances = [math.dist(start, point) for point in path]
    for step, distance in zip(other.steps, distances, strict=True):
        if layers and distance < _SAME_WEIGHTS:
            return Place(step, exact=True) if step else None
    nearest = [(*_nearest(start, a, b), at) for at, (a, b) in enumerate(pairwise(path))]
    distance, share, at = min(nearest, default=(math.inf, 0, 0))
    if not distance * _CLOSER < distances[0]:
        return None
    # The same weights and the same batch give the same gradient.
    first = next((x.high for x in lost.norms[:1] if x.end - x.first <= 1), math.nan)
    begin, end = other.steps[max(0, at - 1)], other.steps[: at + 3][-1]
    same = [x for x, y in measured_norms(other.norms).items() if begin <= x <= end and y == first]
    if len(same) == 1:
        return Place(same[0], exact=True)
    step = round(other.steps[at] + share * (other.steps[at + 1] - other.steps[at]))
    return Place(step, exact=False) if step and len(layers) >= _ENOUGH_LAYERS else None


def _log(norm: float) -> float:
    return math.log(norm) if 0 < norm < math.inf else -100.0


def _nearest(point: Sequence[float], a: Sequence[float], b: Sequence[float]) -> tuple[float, float]:
    """The point's distance from the line between `a` and `b`, and how far along that is."""
    along = sum((p - x) * (y - x) for p, x, y in zip(point, a, b, strict=True))
    share = min(1.0, max(0.0, along / (math.dist(a, b) ** 2 or 1)))
    return math.dist(point, [x + share * (y - x) for x, y in zip(a, b, strict=True)]), share
