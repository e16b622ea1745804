"""Gathers the digests that ranks send in a few rounds only, until a round's can be compared."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gradaudit_auditor.correlate.facts import Facts, optional
from gradaudit_auditor.correlate.observations import Batches, Drift
from gradaudit_protos.v1.ingest_pb2 import Progress

_MAX_OPEN_ROUNDS = 1024
# Agents begin a digest of batches at round 0 and at each power of 4.
_BATCH_ROUNDS = frozenset({0, *(4**power for power in range(2, 16))})


@dataclass(slots=True)
class _Round:
    opened: float
    # The first message, which stands for all in what they have in common.
    first: Any
    # How many ranks are to be compared.
    size: int
    by_rank: dict[int, Any] = field(default_factory=dict)


class Digests:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        # By table of observations, model, the number of the observation, and round.
        self._open: dict[tuple[str, str, int, int], _Round] = {}

    def add(self, rank: int, progress: Progress, now: float) -> None:
        facts, model = self._facts, progress.model
        for batch in progress.batch_digests:
            if batch.round in _BATCH_ROUNDS:
                said = (batch.value, optional(batch, "norm"))
                key = ("batches", model, batch.round, batch.round)
                self._note(key, batch, len(facts.group(model)), now)[rank] = said
        for part in progress.slice_digests:
            key = ("drifts", model, facts.first_equal(model, rank), part.round)
            size = len(facts.equal_ranks(model, rank))
            self._note(key, part, size, now)[rank] = tuple(part.values)

    def conclude(self, now: float, closed: bool) -> Iterator[tuple[str, tuple[str, int], Any]]:
        """Observations from the rounds of which all ranks have spoken, or no more will."""
        facts = self._facts
        for key, entry in list(self._open.items()):
            (table, model, number, _), size = key, entry.size
            late = now - entry.opened > 4 * facts.settle_seconds
            if len(entry.by_rank) >= size or late or closed:
                del self._open[key]
                if table == "batches":
                    yield table, (model, number), _batches(entry, size)
                elif not facts.models[model].custom_reduction:
                    yield table, (model, number), _drift(entry, size, now)

    def _note(
        self, key: tuple[str, str, int, int], first: Any, size: int, now: float
    ) -> dict[int, Any]:
        """Where to write what a rank has said."""
        if key not in self._open and len(self._open) < _MAX_OPEN_ROUNDS:
            self._open[key] = _Round(now, type(first).FromString(first.SerializeToString()), size)
        return self._open[key].by_rank if key in self._open else {}


def _batches(entry: _Round, size: int) -> Batches:
    complete = len(entry.by_rank) >= size
    holders = Counter(value for value, _ in entry.by_rank.values())
    return Batches(
        digests=[
            (rank, value, norm)
            for rank, (value, norm) in sorted(entry.by_rank.items())
            if holders[value] > 1 or not complete
        ],
        complete=complete,
        time=entry.opened,
        step=entry.first.step,
        global_step=optional(entry.first, "global_step"),
    )


def _drift(entry: _Round, size: int, now: float) -> Drift | None:
    camps = Counter(entry.by_rank.values())
    if len(camps) < 2:
        return None
    usual, holders = camps.most_common(1)[0]
    odd = [rank for rank, values in sorted(entry.by_rank.items()) if values != usual]
    columns = zip(entry.first.parameters, *camps, strict=False)
    return Drift(
        round=entry.first.round,
        time=now,
        odd_ranks=odd if 2 * holders > size else [],
        compared=len(entry.by_rank),
        complete=len(entry.by_rank) >= size,
        parameters=[position for position, *values in columns if len(set(values)) > 1],
        parameters_round=entry.first.round,
    )
