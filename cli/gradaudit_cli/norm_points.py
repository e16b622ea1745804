"""Reads the stored curve of a model's gradient norm, in which a point may cover several steps."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gradaudit_auditor.queries import Document


class NormPoint(NamedTuple):
    """The least and the greatest norm from `first` up to `end`, and the step of each."""

    first: float
    end: float
    low_step: float
    high_step: float
    # NaN if none was finite.
    low: float
    high: float
    # False for the last point, if the job had not made all of its steps.
    whole: bool

    @property
    def last_step(self) -> float:
        return max(self.low_step, self.high_step, self.end - 1 if self.whole else 0)

    def moved(self, by: float) -> "NormPoint":
        first, end, low_step, high_step = (step + by for step in self[:4])
        return self._replace(first=first, end=end, low_step=low_step, high_step=high_step)


def norm_points(history: Document, number: Callable[[float], float]) -> list[NormPoint]:
    """`number` renumbers each step. A value whose step was not stored stands in the middle."""
    if not (curve := history["norms"]):
        return []
    width = curve["width"]

    def step_of(name: str, at: int) -> float:
        places = curve.get(name, ())
        place = places[at] if at < len(places) else None
        return number(at * width + (width // 2 if place is None else place))

    return [
        NormPoint(
            first=number(at * width),
            end=number((at + 1) * width),
            low_step=step_of("low_at", at),
            high_step=step_of("high_at", at),
            low=math.nan if low is None else low,
            high=math.nan if high is None else high,
            whole=width == 1 or (at + 1) * width <= curve["step"],
        )
        for at, (low, high) in enumerate(zip(curve["low"], curve["high"], strict=True))
    ]


def measured_norms(points: Iterable[NormPoint]) -> dict[float, float]:
    """The norms that were kept, by step and in order."""
    found: dict[float, float] = {}
    for point in points:
        found |= sorted({point.low_step: point.low, point.high_step: point.high}.items())
    return found
