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
    by_rank: dict[int, Any] = field(default_factory=dict)


class Digests:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        # By table of observations, model and round.
        self._open: dict[tuple[str, str, int], _Round] = {}

    def add(self, rank: int, progress: Progress, now: float) -> None:
        for batch in progress.batch_digests:
            if batch.round in _BATCH_ROUNDS:
                said = (batch.value, optional(batch, "norm"))
                self._note(("batches", progress.model, batch.round), batch, rank, said, now)
        for part in progress.slice_digests:
            self._note(("drifts", progress.model, part.round), part, rank, tuple(part.values), now)

    def conclude(self, now: float, closed: bool) -> Iterator[tuple[str, tuple[str, int], Any]]:
        """Observations from the rounds of which all ranks have spoken, or no more will."""
        facts = self._facts
        for (table, model, number), entry in list(self._open.items()):
            size = len(facts.group(model))
            late = now - entry.opened > 4 * facts.settle_seconds
            if len(entry.by_rank) >= size or late or closed:
                del self._open[table, model, number]
                if table == "batches":
                    yield table, (model, number), _batches(entry, size)
                elif not facts.models[model].custom_reduction:
                    yield table, (model, 0), _drift(entry, size, now)

    def _note(
        self, key: tuple[str, str, int], first: Any, rank: int, said: Any, now: float
    ) -> None:
        if key not in self._open and len(self._open) < _MAX_OPEN_ROUNDS:
            self._open[key] = _Round(now, type(first).FromString(first.SerializeToString()))
        if key in self._open:
            self._open[key].by_rank[rank] = said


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
