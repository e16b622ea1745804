"""The script's number for a model's past rounds, from the few in which ranks happened to report."""

from bisect import bisect_left
from collections.abc import Iterable

_KEPT = 4096


class GlobalSteps:
    def __init__(self) -> None:
        self._by_round: dict[int, int] = {}
        self._first_offset: int | None = None
        # Every round so far has been one global step.
        self._in_step = True

    def add(self, number: int, global_step: int) -> None:
        known = self._by_round
        if number in known and known[number] >= global_step:
            return
        known[number] = global_step
        if self._first_offset is None:
            self._first_offset = global_step - number
        self._in_step &= global_step - number == self._first_offset
        if len(known) > _KEPT:
            self._by_round = dict(sorted(known.items())[_KEPT // 4 :])

    def of(self, rounds: Iterable[int]) -> dict[int, int]:
        """Those that can be told. Under accumulation, a round between two reports cannot."""
        reported = sorted(self._by_round)
        found = {number: self._infer(number, reported) for number in rounds}
        return {number: step for number, step in found.items() if step is not None and step >= 0}

    def _infer(self, number: int, reported: list[int]) -> int | None:
        known, place = self._by_round, bisect_left(reported, number)
        if number in known or place == len(reported):
            return known.get(number)
        after = reported[place]
        counted_back = known[after] - (after - number)
        if place == 0:
            return counted_back if self._in_step else None
        before = reported[place - 1]
        if known[after] == known[before]:
            return known[after]
        return counted_back if known[after] - known[before] == after - before else None
