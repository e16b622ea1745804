"""Which row of the data set lies at each place of a step's batch."""

import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit.deadline import Deadline
from gradaudit.diagnose.origins.step import Step
from gradaudit.diagnose.origins.trials import batch_of
from gradaudit.diagnose.rows.collation import Placement, find_placement
from gradaudit.diagnose.rows.lineage import NOBODY, Lineage, Marked
from gradaudit.diagnose.rows.matching import axis_in
from gradaudit.hooks.loaders import BATCHES, Batch
from gradaudit.record.entries import ExternalTensor
from gradaudit.torch_internals.tensors import storage_key, version_of

# Finding where a batch's samples lie may take a process of its own.
_MOST_BATCHES = 4


class Sample(NamedTuple):
    batch: Batch
    # Where the loader put it, and the positions in `batch.indices` that it may have come from.
    place: int
    positions: set[int]


class Slices(NamedTuple):
    """A tensor cut along an axis, with the mark of each slice's sample."""

    axis: int
    marks: Sequence[int]


class Layout(NamedTuple):
    # The step's tensors that came from a loader.
    slices: dict[ExternalTensor, Slices]
    # By their marks, the samples that those hold.
    samples: dict[int, Sample]

    def rows_of(self, marks: Collection[int]) -> list[int]:
        """Empty if another sample cannot be told from one of these, or two loaders made them."""
        samples = [self.samples[each] for each in marks]
        if len({each.batch for each in samples}) != 1:
            return []
        positions = {position for each in samples for position in each.positions}
        rows = {operator.index(samples[0].batch.indices[each]) for each in positions}
        return sorted(rows) if len(positions) == len(marks) or len(rows) == 1 else []

    def places_of(self, marks: Collection[int]) -> list[int]:
        """Where they lie in the step's batch, if it has one place for each sample."""
        for _, own in self.slices.values():
            if len(own) == len(set(own)) == len(self.samples):
                return [place for place, each in enumerate(own) if each in marks]
        return []

    def replacing(self, donors: dict[int, int]) -> dict[ExternalTensor, Tensor]:
        """The step's tensors, with the values of each sample's donor in its place."""
        changes = {}
        for slot, (axis, marks) in self.slices.items():
            places: dict[int, list[int]] = {}
            for place, mark in enumerate(marks):
                places.setdefault(mark, []).append(place)
            kept = [each for mark, each in places.items() if mark not in (*donors, NOBODY)]
            order = list(range(len(marks)))
            for mark, donor in donors.items():
                given = places.get(donor) or (kept[donor % len(kept)] if kept else [])
                for number, place in enumerate(places.get(mark, ()) if given else ()):
                    order[place] = given[number % len(given)]
            chosen = torch.tensor(order, device=slot.value.device)
            changes[slot] = slot.value.index_select(axis, chosen)
        return changes


def layout_of(step: Step, deadline: Deadline) -> Layout | None:
    """By the operations that made each input, or else by its values."""
    slots = [each for each in batch_of(step.entries) if _is_data(each)]
    deliveries, lineage, slices = _Deliveries(deadline), Lineage(step.log, deadline), {}
    for slot in slots:
        moment = next(each.number for each in step.entries if slot in each.inputs)
        marks = lineage.marks_of(slot, moment, deliveries.holds, deliveries.marked)
        if marks is not None and (cut := _slices_of(marks)):
            slices[slot] = cut
    sources = {each.batch for each in deliveries.samples_in(slices).values()}
    others = [each for each in slots if each not in slices]
    if batch := _best_match(others, list(sources) or deliveries.latest, deadline):
        slices |= deliveries.matching(others, batch)
    # A batch that only shares its labels with the step's may be any other one.
    floats = [each.value.numel() for each in slots if each.value.is_floating_point()]
    samples = deliveries.samples_in(slices)
    if not sources and all(each.value.ndim < 2 for each in slices):
        samples = samples if max(floats, default=0) <= len(samples) else {}
    return Layout(slices, samples) if samples else None


class _Deliveries:
    """The loaders' latest batches. Their samples get marks as they are needed."""

    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline
        self.latest = BATCHES.latest()
        batches = [*BATCHES.kept_by_the_script(), *self.latest]
        self._by_storage = {storage_key(x): batch for batch in batches for x in batch.tensors}
        self._slices: dict[Batch, dict[int, Slices]] = {}
        self._samples: dict[int, Sample] = {}

    def holds(self, storage: int) -> bool:
        return storage in self._by_storage

    def marked(self, storage: int) -> Marked | None:
        batch, marked = self._by_storage[storage], None
        if batch not in self._slices and len(self._slices) >= _MOST_BATCHES:
            return None
        for number, (axis, marks) in self._slices_in(batch).items():
            tensor = batch.tensors[number]
            if storage_key(tensor) == storage and 0 not in tensor.stride():
                marked = marked or Marked.blank(tensor, batch.versions[number])
                if marked is not None and marked.tensor.dtype == tensor.dtype:
                    own = torch.tensor(marks, dtype=torch.int32, device="cpu")
                    marked.under(tensor).movedim(axis, -1).copy_(own)
        return marked

    def matching(self, slots: list[ExternalTensor], batch: Batch) -> dict[ExternalTensor, Slices]:
        intact, slices = _intact(batch), {}
        sources = [(intact[n], each) for n, each in self._slices_in(batch).items() if n in intact]
        for slot in slots:
            axes = ((axis_in(slot.value, x, own.axis), tuple(own.marks)) for x, own in sources)
            if len(found := {Slices(axis, marks) for axis, marks in axes if axis is not None}) == 1:
                slices[slot] = found.pop()
        return slices

    def samples_in(self, slices: dict[ExternalTensor, Slices]) -> dict[int, Sample]:
        marks = {mark for each in slices.values() for mark in each.marks} - {NOBODY}
        return {mark: self._samples[mark] for mark in sorted(marks)}

    def _slices_in(self, batch: Batch) -> dict[int, Slices]:
        """By the number of each of its tensors."""
        if batch not in self._slices:
            axes, positions, pieces = self._placement(batch)
            first = len(self._samples) + 1
            marks = range(first, first + len(positions))
            self._samples |= {first + n: Sample(batch, n, each) for n, each in enumerate(positions)}
            self._slices[batch] = {number: Slices(axis, marks) for number, axis in axes.items()}
            for number, places in pieces.items():
                own = [NOBODY if each is None else first + each for each in places]
                self._slices[batch][number] = Slices(0, own)
        return self._slices[batch]

    def _placement(self, batch: Batch) -> Placement:
        try:
            named = min(map(operator.index, batch.indices)) >= 0
        except TypeError:  # The data set has keys of its own.
            named = False
        count, tensors = len(batch.indices), dict(enumerate(batch.tensors))
        if not named:
            return Placement({}, [], {})
        if count == 1:
            return Placement({}, [{0}], {number: [0] * len(x) for number, x in tensors.items()})
        if batch.stacked:
            axes = {number: 0 for number, each in tensors.items() if len(each) == count}
            return Placement(axes, [{each} for each in range(count)], {})
        return find_placement(batch, _intact(batch), self._deadline)


def _is_data(slot: ExternalTensor) -> bool:
    value = slot.value
    dense = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested
    return dense and value.ndim > 0 and value.numel() > 0 and not slot.has_history


def _slices_of(marks: Tensor) -> Slices | None:
    """Along the first axis that keeps the samples apart."""
    for axis, size in enumerate(marks.shape):
        values = marks.movedim(axis, 0).reshape(size, -1)
        own = values.amax(1)
        if own.max() > NOBODY and ((values == own[:, None]) | (values == NOBODY)).all():
            return Slices(axis, own.tolist()) if own.min() >= NOBODY else None
    return None


def _intact(batch: Batch) -> dict[int, torch.Tensor]:
    pairs = enumerate(zip(batch.tensors, batch.versions, strict=True))
    return {number: each for number, (each, version) in pairs if version_of(each) == version}


def _best_match(
    slots: list[ExternalTensor], batches: list[Batch], deadline: Deadline
) -> Batch | None:
    """None unless one of them fits the values better than any other."""
    fits = []
    for batch in batches:
        deadline.check()
        if size := _matched_size(slots, batch):
            fits.append((size, batch))
    most = max((size for size, _ in fits), default=0)
    best = [batch for size, batch in fits if size == most]
    return best[-1] if best and all(each.indices == best[0].indices for each in best) else None


def _matched_size(slots: list[ExternalTensor], batch: Batch) -> int:
    sources = [
        (each, axis)
        for each in _intact(batch).values()
        for axis, size in enumerate(each.shape[: 1 if batch.stacked else 2])
        if size == len(batch.indices) or not (axis or batch.stacked)
    ]
    matched = (s for s in slots if any(axis_in(s.value, *each) is not None for each in sources))
    return sum(each.value.numel() for each in matched)
