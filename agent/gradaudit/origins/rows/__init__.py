"""The rows of the data set that are to blame for a step.

A row is named only if the step is sound with other samples of the batch in its place, and still
at fault with just that row put back.
"""

import math
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch

from gradaudit.host.batches import Batch
from gradaudit.host.deadline import Deadline, ReplayStopped
from gradaudit.origins.rows.layout import Layout, layout_of
from gradaudit.origins.search import Diagnosis
from gradaudit.origins.step import Step
from gradaudit.origins.trials import TrialFailed, batch_of, gradient_norm, micro_batches
from gradaudit_protos.v1.ingest_pb2 import Finding

_MOST_ROWS = 8
_STANDS_OUT = 5.0


class Rows(NamedTuple):
    rows: Sequence[int] = ()
    places: Sequence[int] = ()
    # For an iterable data set, the batch in whose stream `rows` are positions.
    streamed: Batch | None = None

    def write_into(self, finding: Finding) -> None:
        if self.places:
            finding.evidence.samples[:] = self.places
        if (batch := self.streamed) is None:
            finding.cause.rows[:] = self.rows
            return
        stream, evidence = "the stream", finding.evidence
        if batch.worker is not None:
            stream, evidence.worker = f"the stream of worker {batch.worker}", batch.worker
        evidence.stream_positions[:] = self.rows
        where = f"at {', '.join(map(str, self.rows))}"
        if not self.rows:
            in_order = ", ".join(str(batch.indices[each]) for each in self.places)
            where = (
                f"among {batch.indices[0]} to {batch.indices[-1]}: at {in_order}, if the collate"
                " function keeps their order"
            )
        evidence.notes.append(f"In {stream}, counted from 0, it is {where}.")


def find_rows(
    step: Step,
    bound: float,
    deadline: Deadline,
    hints: Sequence[Sequence[int]] = (),
    *,
    batch_is_to_blame: bool,
) -> Rows:
    """`step` has one backward, and is sound with a norm below `bound`. `hints` are places."""
    deadline = Deadline(deadline.left / 2)  # The rest is for the capsule.
    try:
        if (layout := layout_of(step, deadline)) is None:
            return Rows()
        digest = zlib.crc32(repr(layout.batch.indices).encode())
        if step.most(digest) != -step.most(-digest):  # Ranks that replay together try one batch.
            return Rows()
        if len(layout.samples) == 1:  # There is no other sample to try.
            whole = len(layout.axes) == sum(each.value.ndim > 0 for each in batch_of(step.entries))
            places = [0] if batch_is_to_blame and whole else []
        else:
            places = sorted(_Search(step, layout, bound, deadline).places(hints))
    except (TrialFailed, ReplayStopped):
        return Rows()
    streamed = layout.batch if places and layout.batch.is_stream else None
    return Rows(layout.rows_at(places), places, streamed)


def name_rows(finding: Finding, step: Step, diagnosis: Diagnosis, deadline: Deadline) -> None:
    """For a value that is not finite."""
    origin, parts = diagnosis.origin, micro_batches(step)[diagnosis.micro_batch or 0 :]
    if origin is None or origin.phase not in ("input", "forward", "backward") or not parts:
        return
    # Where weights have grown, the largest sample overflows first and is innocent all the same.
    narrow = origin.output is not None and origin.output.dtype == "float16" and origin.output.infs
    if origin.phase == "input" or not (narrow or (origin.far and not origin.far.argument)):
        held_it, parts[0].exchange = origin.phase == "input", None  # The peers have gone on.
        rows = find_rows(parts[0], math.inf, deadline, origin.positions, batch_is_to_blame=held_it)
        rows.write_into(finding)


class _Search:
    def __init__(self, step: Step, layout: Layout, bound: float, deadline: Deadline) -> None:
        self._step = step
        self._layout = layout
        self._bound = bound
        self._deadline = deadline
        self._count = len(layout.samples)

    def places(self, hints: Sequence[Sequence[int]]) -> Collection[int]:
        tried = []
        for suspects in map(set, (*self._outliers(), *hints)):
            few = 0 < len(suspects) <= min(_MOST_ROWS, self._count // 2)
            if few and max(suspects) < self._count and suspects not in tried:
                tried.append(suspects)
                if guilty := self._confirmed(suspects):
                    return guilty
        return self._confirmed(self._bisect())

    def _outliers(self) -> Iterator[list[int]]:
        for slot, axis in self._layout.axes.items():
            if slot.value.is_floating_point() and slot.value.numel():
                values = slot.value.movedim(axis, 0).reshape(self._count, -1).float()
                sizes = values.abs().amax(1).nan_to_num(math.inf, math.inf)
                yield (sizes > _STANDS_OUT * sizes.median()).nonzero().flatten().tolist()

    def _bisect(self) -> set[int]:
        suspects = list(range(self._count))
        while len(suspects) > 1:
            first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            suspects = first if self._is_sound_without(set(first)) else second
        return set(suspects)

    def _confirmed(self, suspects: set[int]) -> set[int]:
        if not all(self._is_sound_without(suspects, backwards=each) for each in (False, True)):
            return set()
        guilty = {each for each in suspects if not self._is_sound_without(suspects, back=each)}
        return guilty if guilty == suspects or self._is_sound_without(guilty) else set()

    def _is_sound_without(
        self, places: set[int], *, backwards: bool = False, back: int | None = None
    ) -> bool:
        """`back` is left in after all, and stands in for no other."""
        order = list(range(self._count))
        donors = sorted(set(order) - places, reverse=backwards)
        for number, place in enumerate(sorted(places - {back})):
            order[place] = donors[number % len(donors)]
        changes = {
            slot: slot.value.index_select(axis, torch.tensor(order, device=slot.value.device))
            for slot, axis in self._layout.axes.items()
        }
        return gradient_norm(self._step, self._deadline, changes) < self._bound
