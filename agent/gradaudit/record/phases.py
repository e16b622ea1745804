"""The phases of a step, and how many of the script's own operations the log may record in each."""

import math
import time
from collections.abc import Callable, Iterable

from torch import Tensor

from gradaudit.torch_internals.tensors import storage_key

BEFORE_MODEL, LOSS, AFTER_BACKWARD, OPTIMIZER = "before", "loss", "after_backward", "optimizer"

# So many operations of each phase are recorded whatever they cost.
ALWAYS_RECORDED = 32
# Beyond those, recording may take this share of the run's time, after a first allowance.
_SHARE = 0.005
_FIRST_OPERATIONS = 14_000
_SECONDS_PER_OPERATION = 20e-6
# What these cost to record, in operations.
CALL_COST, COLLECTIVE_COST, BYTE_COST = 4, 8, 1 / 50_000
# A phase that was too long this often in a row, as a simulator's is, is tried only now and then.
_OVERRUNS = 2
_RETRY_EVERY = 32
_PHASES_IN_FULL = 64


class Phase:
    """A part of a step, between two of: forward, backward and update."""

    name = ""
    number = 0
    # What it was taken for until a forward came with no update before it.
    began_as: "Phase | None" = None
    # How many more operations may be recorded before the budget must be asked.
    room: float = ALWAYS_RECORDED
    # Some of its operations went unrecorded.
    cut_short = False
    # After backward: the storages that it has written in place, or handed to a module.
    touched: frozenset[int] | set[int] = frozenset()
    # It has replaced a gradient, or run code that may have written anything.
    touched_more = False

    def touch(self, storages: Iterable[int]) -> None:
        if not isinstance(self.touched, set):
            self.touched = set()
        self.touched.update(storages)

    def may_have_written(self, tensors: Callable[[], Iterable[Tensor]]) -> bool:
        if self.cut_short or self.touched_more:
            return True
        return bool(self.touched) and not self.touched.isdisjoint(map(storage_key, tensors()))


class Budget:
    def __init__(self) -> None:
        self._operations = float(_FIRST_OPERATIONS)
        self._counted_at = time.monotonic()
        # By name: how often in a row that phase has gone without a whole record.
        self.overruns: dict[str, int] = {}
        # So many more phases are recorded whatever they cost.
        self.in_full = 0

    def begin(self, phase: Phase, ended: Phase) -> None:
        """Needed only while there are `overruns`, or phases to record `in_full`."""
        if not ended.cut_short:
            self.overruns.pop(ended.name, None)
        overruns = self.overruns.get(phase.name, 0)
        if self.in_full:
            self.in_full -= 1
            phase.room = math.inf
        elif overruns >= _OVERRUNS and overruns % _RETRY_EVERY:
            self._cut(phase)

    def extend(self, phase: Phase) -> None:
        """Give a phase more room, or else cut it short."""
        now = time.monotonic()
        earned = (now - self._counted_at) * _SHARE / _SECONDS_PER_OPERATION
        self._operations = min(_FIRST_OPERATIONS, self._operations + earned)
        self._counted_at, wanted = now, ALWAYS_RECORDED - phase.room
        if self._operations < wanted:
            self._cut(phase)
        else:
            self._operations -= wanted
            phase.room = ALWAYS_RECORDED

    def lift(self) -> None:
        """A fault was born off the record. Such faults recur, so record the next steps whole."""
        self.in_full = _PHASES_IN_FULL

    def _cut(self, phase: Phase) -> None:
        phase.cut_short = True
        self.overruns[phase.name] = self.overruns.get(phase.name, 0) + 1
