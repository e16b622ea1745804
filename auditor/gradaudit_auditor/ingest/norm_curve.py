"""A model's gradient norm over all of its steps, in bounded room and with every spike kept."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gradaudit_protos.v1.ingest_pb2 import Progress

_MOST_POINTS = 1024
_MOST_ANCHORS = 256


@dataclass(kw_only=True, slots=True)
class NormCurve:
    """Point `n` stands for the `width` steps from `n * width`. Neighbours merge as a run grows."""

    width: int = 1
    # The least and the greatest finite norm after reduction. None where there was none.
    low: list[float | None] = field(default_factory=list)
    high: list[float | None] = field(default_factory=list)
    # In which of the point's steps each was measured, from 0. None if an older release stored it.
    low_at: list[int | None] = field(default_factory=list)
    high_at: list[int | None] = field(default_factory=list)
    # Pairs of a step and the script's number for it.
    global_steps: list[list[int]] = field(default_factory=list)
    # How far it has been told.
    round: int = 0
    step: int = 0
    # How far rounds run ahead of steps.
    lead: int = 0

    def add(self, progress: Progress) -> None:
        """Ranks report the same norms, so whichever is first speaks for all."""
        if progress.round <= self.round or progress.joined:
            return
        if progress.step < self.step:  # A lone process has begun another trial.
            self.width, self.low, self.high, self.global_steps, self.step = 1, [], [], [], 0
            self.low_at, self.high_at = [], []
        if not self.low and progress.rounds and progress.rounds[0] < progress.round:
            # A model's rounds need not begin at 0, and the first ones may have been dropped.
            self.round = progress.rounds[0]
            self.step = max(0, progress.step - (progress.round - self.round))
            self.lead = self.round - self.step
        lead = progress.round - progress.step
        # A report that is sent between a backward and its update is one more round ahead.
        if lead - self.lead in (0, 1):
            first, pace = max(0, self.round - self.lead), 1.0
        else:  # Under gradient accumulation, several rounds may make one step.
            first, pace = self.step, (progress.step - self.step) / (progress.round - self.round)
            self.lead = lead
        for number, norm in zip(progress.rounds, progress.reduced_norms, strict=False):
            if self.round <= number <= progress.round and 0 <= norm < math.inf:
                self._note(first + int((number - self.round) * pace), norm)
        self.round, self.step = progress.round, progress.step
        if progress.HasField("global_step"):
            self._anchor(progress.step, progress.global_step)

    def _note(self, step: int, norm: float) -> None:
        while step // self.width >= _MOST_POINTS:
            self._pad(2 * math.ceil(len(self.high) / 2))
            self.low, self.low_at = _halved(self.low, self.low_at, self.width, min)
            self.high, self.high_at = _halved(self.high, self.high_at, self.width, max)
            self.width *= 2
        at, within = divmod(step, self.width)
        if at >= len(self.high_at):
            self._pad(max(at + 1, len(self.high)))
        low, high = self.low[at], self.high[at]
        if low is None or norm < low:
            self.low[at], self.low_at[at] = float(f"{norm:.5g}"), within
        if high is None or norm > high:
            self.high[at], self.high_at[at] = float(f"{norm:.5g}"), within

    def _pad(self, points: int) -> None:
        for values in (self.low, self.high, self.low_at, self.high_at):
            values.extend([None] * (points - len(values)))

    def _anchor(self, step: int, global_step: int) -> None:
        anchors = self.global_steps
        if anchors and anchors[-1][0] == step:
            return
        if len(anchors) >= _MOST_ANCHORS:
            del anchors[1:-1:2]
        anchors.append([step, global_step])


def _halved(
    values: list[float | None], places: list[int | None], width: int, choose: Callable[..., Any]
) -> tuple[list[float | None], list[int | None]]:
    """Keep the chosen one of each two neighbours, with its place in the wider point."""
    pairs = ([x for x in (at, at + 1) if values[x] is not None] for at in range(0, len(values), 2))
    kept = [choose(pair, key=values.__getitem__, default=2 * n) for n, pair in enumerate(pairs)]
    return (
        [values[at] for at in kept],
        [None if (place := places[at]) is None else place + at % 2 * width for at in kept],
    )
