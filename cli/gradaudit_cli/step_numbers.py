"""Turns an attempt's steps, which count from 0, into the numbers that the script's logs have."""

import bisect
import math
from collections.abc import Sequence
from itertools import pairwise

from gradaudit_auditor.queries import Document

# Between two reports, steps for each update may differ from the run's by this share.
_UNEVEN = 0.25


class StepNumbers:
    """Under gradient accumulation, a step between two updates gets a fraction."""

    def __init__(self, anchors: Sequence[Sequence[int]] = (), *, accumulates: bool = True) -> None:
        """`anchors` are steps with the script's number for each, as ranks happened to report."""
        pairs = [(step, number) for step, number in anchors] or [(0, 0)]
        if pairs[0][1] < pairs[0][0] - 1:
            pairs.insert(0, (0, 0))
        (start, first), (end, last) = pairs[0], pairs[-1]
        pace = round((end - start) / (last - first)) if accumulates and last > first else 1
        even = pace > 1 and all(
            abs(b[0] - a[0] - pace * (b[1] - a[1])) <= pace + _UNEVEN * (b[0] - a[0])
            for a, b in pairwise(pairs)
        )
        self._pace = pace if even else 1
        # The largest, since a report from between a backward and its update has that step's
        # number still, and a count that the optimizer has lost begins again from 0.
        offsets = [number * self._pace - step for step, number in pairs]
        self._offset = math.ceil(max(0, *offsets) / self._pace) * self._pace
        # Some updates had fewer steps, as at the end of an epoch.
        self._anchors = pairs if even and max(offsets) - min(offsets) > pace else []

    @classmethod
    def of(cls, history: Document) -> "StepNumbers":
        anchors = history["norms"]["global_steps"] if history["norms"] else ()
        # With no wrapper, a step is an update.
        return cls(anchors, accumulates=not history["model"].startswith("alone-"))

    def __call__(self, step: float) -> float:
        if not (anchors := self._anchors):
            return (step + self._offset) / self._pace
        at = min(max(1, bisect.bisect(anchors, step, key=lambda pair: pair[0])), len(anchors) - 1)
        (start, first), (end, last) = anchors[at - 1], anchors[at]
        return max(0, first + (step - start) * (last - first) / max(1, end - start))
