"""For how long two runs compute the same numbers, as two runs of one seed do."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradaudit_cli.comparing.differences import Differences, log_ratio
from gradaudit_cli.norm_points import NormPoint

# The gradient norm is stored with five digits.
_ROUNDING = 1.5e-4
# In the order in which a step makes them.
_MEASURES = ("weight_norm", "gradient_norm", "update_ratio")
# Rounding that differs between runs grows slowly, and does not begin with this much.
_ABRUPT_IN_THE_MODEL, _ABRUPT_IN_A_LAYER = 0.02, 0.1
# What a resume has lost takes a few updates to show.
_STEPS_AFTER_A_RESUME = 8


class _Reading(NamedTuple):
    step: float
    order: int
    # The largest difference, and how large a first one must be to count as abrupt.
    size: float
    abrupt_from: float


@dataclass(frozen=True, slots=True)
class Sameness:
    # The last step up to which all gradients are equal. None if the first ones differ.
    until: float | None
    # The step at which something then differs. None if nothing ever does, or with no `until`.
    ends: float | None = None
    # It differs by more than rounding could have made it so soon.
    abruptly: bool = False
    # The layers were equal bit for bit over several samples, so the runs have no noise at all.
    bitwise: bool = False


def sameness(
    differences: Differences, ours: Sequence[NormPoint], theirs: Sequence[NormPoint]
) -> Sameness:
    readings = heapq.merge(sorted(_of_norms(ours, theirs)), _of_layers(differences))
    until = None
    for reading in readings:
        if reading.size > _ROUNDING:
            if until is None:
                break
            earlier = [x for x in differences.pairs if x.same_step and x.step < reading.step]
            bitwise = len(earlier) > 1 and not any(abs(x) > 0 for x in earlier[-1].differences)
            resumed = any(x.resumed and until <= x.step <= reading.step for x in differences.pairs)
            last = reading.step + _STEPS_AFTER_A_RESUME
            soon = [x for x in readings if x.step <= last] if resumed else []
            abruptly = any(x.size > x.abrupt_from for x in (reading, *soon))
            return Sameness(until, reading.step, abruptly, bitwise)
        if _MEASURES[reading.order] == "gradient_norm":
            until = reading.step
    return Sameness(until)


def _of_layers(differences: Differences) -> Iterator[_Reading]:
    for pair in (each for each in differences.pairs if each.same_step):
        for order, measure in enumerate(_MEASURES):
            if sizes := [abs(x) for x in differences.of(pair, measure) if not math.isnan(x)]:
                yield _Reading(pair.step, order, max(sizes), _ABRUPT_IN_A_LAYER)


def _of_norms(ours: Sequence[NormPoint], theirs: Sequence[NormPoint]) -> Iterator[_Reading]:
    """The longer run has wider points, so each is held against the points that fill it."""
    order = _MEASURES.index("gradient_norm")
    for wide, narrow in ((ours, theirs), (theirs, ours)):
        starting = {round(each.first, 6): each for each in narrow if each.whole}
        for point in (each for each in wide if each.whole):
            parts, reached, end = [], round(point.first, 6), round(point.end, 6)
            while reached < end and (part := starting.get(reached)) and part.end > part.first:
                parts.append(part)
                reached = round(part.end, 6)
            known = [each for each in parts if not math.isnan(each.high)]
            if reached == end and known and not math.isnan(point.high):
                low, high = min(x.low for x in known), max(x.high for x in known)
                size = max(abs(log_ratio(point.low, low)), abs(log_ratio(point.high, high)))
                yield _Reading(max(point.first, point.end - 1), order, size, _ABRUPT_IN_THE_MODEL)
