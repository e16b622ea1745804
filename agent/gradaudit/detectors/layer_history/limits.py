"""The layers that head for the largest number of their dtype."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from gradaudit.detectors.layer_history.onset import runs_away
from gradaudit.detectors.layer_history.series import Series
from gradaudit_protos.v1.ingest_pb2 import NearLimit

LISTED = 4
# An output above this share of the limit needs only to rise.
_CLOSE = 1 / 64
# The limit must be due within this many steps, or within twice the run so far.
_HORIZON = 5000
# A rise is looked for in the latest few samples, and then in more, where noise hides a slow one.
_SPANS, _FEWEST, _CORRELATION = (4, 24), 4, 0.95
# Of the logarithm. Weights that would grow by this within the horizon are looked at more closely.
_FAST = math.log(100)
_GROWTH_BETWEEN_SAMPLES = 0.3

Points = Sequence[tuple[int, float]]


class Limits:
    def __init__(self, series: Series, layers: Sequence[Sequence[Tensor]]) -> None:
        self._series = series
        self._layers = layers
        self._outputs: dict[int, deque[tuple[int, float]]] = defaultdict(
            lambda: deque(maxlen=max(_SPANS))
        )
        self._dtypes: dict[int, torch.dtype] = {}
        self._lowest: list[float] = []
        # The script computes in float16, whose limit a healthy layer can reach.
        self.in_half = any(each.dtype == torch.half for layer in layers for each in layer)
        # The latest growth in a step of the logarithm of the fastest layer's weights, if fast.
        self.pace = 0.0
        # Soonest first.
        self.near: list[NearLimit] = []

    def longest_gap(self) -> float:
        """How far off the next sample may be."""
        gap = _GROWTH_BETWEEN_SAMPLES / self.pace if self.pace else math.inf
        return min(gap, self.near[0].steps_left / 8) if self.near else gap

    def judge(self, outputs: Mapping[int, tuple[float, torch.dtype]]) -> None:
        """The series has a new sample, in whose step the layers had these outputs."""
        step = self._series.steps[-1]
        horizon = max(_HORIZON, 2 * step)
        close = []
        for layer, (largest, dtype) in outputs.items():
            if 0 < largest < math.inf:
                self._outputs[layer].append((step, largest))
                self._dtypes[layer] = dtype
                close += [layer] * (largest > _CLOSE * torch.finfo(dtype).max)
        found = [self._by_output(layer) for layer in close]
        for layer in self._running_away(horizon):
            if layer not in close:
                found.append(self._by_output(layer) or self._by_weights(layer))
        due = [each for each in found if each is not None and each.steps_left <= horizon]
        self.near = sorted(due, key=lambda each: each.steps_left)[:LISTED]

    def _running_away(self, horizon: int) -> Iterator[int]:
        series = self._series
        now, before = series.latest("weight_norm"), series.latest("weight_norm", back=1)
        self._lowest = list(map(min, now, self._lowest or now))
        gap = max(1, series.steps[-1] - series.steps[-2:][0])
        paces = [
            (math.log(norm / earlier) / gap, layer)
            for layer, (norm, earlier) in enumerate(zip(now, before, strict=True))
            if math.inf > norm > 1.5 * self._lowest[layer] and earlier > 0
        ]
        self.pace = 0.0
        for pace, layer in sorted(paces, reverse=True)[: 2 * LISTED]:
            if pace * horizon > _FAST and (growth := runs_away(series, layer)):
                self.pace = max(self.pace, pace)
                if growth > 3:
                    yield layer

    def _by_output(self, layer: int) -> NearLimit | None:
        points = list(self._outputs.get(layer, ()))
        if not points or points[-1][0] != self._series.steps[-1]:
            return None
        return self._extrapolated(layer, "output", points, self._dtypes[layer])

    def _by_weights(self, layer: int) -> NearLimit | None:
        """Their root mean square, which the largest of them exceeds."""
        tensors = self._layers[layer]
        root = math.sqrt(sum(each.numel() for each in tensors))
        norms = zip(self._series.steps, self._series.of(layer, "weight_norm"), strict=True)
        points = [(step, norm / root) for step, norm in norms if 0 < norm < math.inf]
        dtype = torch.half if self.in_half else tensors[0].dtype
        return self._extrapolated(layer, "weights", points, dtype)

    def _extrapolated(
        self, layer: int, measure: str, points: Points, dtype: torch.dtype
    ) -> NearLimit | None:
        pace = next(filter(None, (_rise(points[-span:]) for span in _SPANS)), None)
        if pace is None:
            return None
        (step, value), limit = points[-1], torch.finfo(dtype).max
        return NearLimit(
            module=self._series.layers[layer],
            measure=measure,
            value=value,
            dtype=str(dtype).removeprefix("torch."),
            limit=limit,
            step=step,
            steps_left=min(1 << 40, max(0, round((math.log(limit) - math.log(value)) / pace))),
        )


def _rise(points: Points) -> float | None:
    """By how much the logarithm rises in a step, if it rises steadily and has not levelled off."""
    steps, logs = [step for step, _ in points], [math.log(value) for _, value in points]
    if len(set(steps)) < _FEWEST or logs[-1] <= logs[0]:
        return None
    steady = statistics.correlation(steps, logs) > _CORRELATION
    return statistics.linear_regression(steps, logs).slope if steady else None
