"""Telling spikes that are faults from those that the run has by design."""

import statistics
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from gradaudit.detectors.gradient_spike.wording import blames_no_batch
from gradaudit.diagnose.origins.step import Spiked
from gradaudit_protos.v1.ingest_pb2 import Finding

# After so many spikes in a row, or so many in `_LATELY` steps, the run's level has moved.
_IN_A_ROW = 5
_FREQUENT = 10
_LATELY = 100
# Nobody weights a task this many times the others.
_NEVER_BY_DESIGN = 1000.0
_SAME_SCALE = 4.0
_AT_RANDOM = 4
# A level that has lasted so many steps has come to stay.
_STAYS = 8


class Spike(NamedTuple):
    step: int
    spiked: Spiked
    finding: Finding | None
    # The lines that led to it, where no ordinary step is known to run them with these settings.
    own_path: Hashable = None

    def may_be_a_task(self) -> bool:
        cause = self.finding.cause if self.finding else None
        blamed = cause is not None and (cause.rows or cause.op or cause.phase == "optimizer")
        return not blamed and self.spiked.value < _NEVER_BY_DESIGN * self.spiked.usual


class Recurrence:
    def __init__(self) -> None:
        self.spikes: deque[Spike] = deque(maxlen=_FREQUENT)
        self._norms: deque[float] = deque(maxlen=_STAYS)

    def follows(self, step: int) -> bool:
        return bool(self.spikes) and self.spikes[-1].step == step - 1

    def level_has_moved(self, step: int) -> bool:
        """Whether one more spike, in this step, is rather the run's new level."""
        ago = [step - each.step for each in self.spikes]
        in_a_row = len(ago) >= _IN_A_ROW and ago[-_IN_A_ROW] == _IN_A_ROW
        return in_a_row or (len(ago) == _FREQUENT and ago[0] <= _LATELY)

    def new_level(self, step: int, norm: float) -> Spike | None:
        """Take each step's norm. Return a spike that has turned out to be only the first step at a
        new level, to which the script's own change led."""
        recent = (each for each in self.spikes if 0 <= step - each.step < _STAYS)
        if (first := next(recent, None)) is None:
            return None
        self._norms.append(norm)
        if step - first.step < _STAYS - 1 or not (first.spiked.is_whole and first.may_be_a_task()):
            return None
        meant = first.own_path or (first.finding is not None and blames_no_batch(first.finding))
        steady = 1 / _SAME_SCALE < statistics.median(self._norms) / first.spiked.value < _SAME_SCALE
        return first if meant and steady else None

    def task(self) -> list[Spike]:
        """The latest spike and its like, if together they look like a task at another scale."""
        last = self.spikes[-1]
        alike = [
            each
            for each in self.spikes
            if each.may_be_a_task()
            and (each.own_path, each.spiked.what) == (last.own_path, last.spiked.what)
            and 1 / _SAME_SCALE < each.spiked.value / last.spiked.value < _SAME_SCALE
        ]
        steps = [each.step for each in alike]
        # A run of steps is one event.
        starts = [step for step in steps if step - 1 not in steps]
        if not last.may_be_a_task() or len(starts) < 2:
            return []
        periodic = len(starts) > 2 and starts[-1] - starts[-2] == starts[-2] - starts[-3]
        frequent = len(starts) >= _AT_RANDOM and starts[-1] - starts[-_AT_RANDOM] < 2 * _LATELY
        return alike if last.own_path or periodic or frequent else []
