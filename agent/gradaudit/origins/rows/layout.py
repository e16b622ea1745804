"""Which row of the data set lies at each place of a step's batch."""

import operator
from collections.abc import Collection
from typing import NamedTuple

import torch

from gradaudit.host.batches import BATCHES, Batch
from gradaudit.host.deadline import Deadline
from gradaudit.origins.rows.collation import find_placement
from gradaudit.origins.rows.matching import axis_in
from gradaudit.origins.step import Step
from gradaudit.origins.trials import batch_of
from gradaudit.torch_internals.tensors import version_of
from gradaudit.watch.tape import ExternalTensor

# Matching samples to places takes the square of this many comparisons.
_MOST_SAMPLES = 256


class Layout(NamedTuple):
    # The step's tensors that came from the batch, each with the axis that counts its samples.
    axes: dict[ExternalTensor, int]
    # For each place, the positions in `batch.indices` of the samples that may lie there.
    samples: list[set[int]]
    batch: Batch

    def rows_at(self, places: Collection[int]) -> list[int]:
        """Empty if another place has a sample that cannot be told from one of these."""
        samples = {sample for place in places for sample in self.samples[place]}
        rows = {operator.index(self.batch.indices[each]) for each in samples}
        return sorted(rows) if len(samples) == len(places) or len(rows) == 1 else []


def layout_of(step: Step, deadline: Deadline) -> Layout | None:
    """None unless one delivered batch fits the step better than any other."""
    slots = [each for each in batch_of(step.entries) if _is_data(each)]
    fits = []
    for batch in BATCHES.latest():
        deadline.check()
        if size := _matched_size(slots, batch):
            fits.append((size, batch))
    most = max((size for size, _ in fits), default=0)
    best = [batch for size, batch in fits if size == most]
    # A batch that only shares its labels with the step's may be any other one.
    floats = [each.value.numel() for each in slots if each.value.is_floating_point()]
    if not best or any(each.indices != best[0].indices for each in best):
        return None
    layout = _lay_out(slots, best[-1], deadline)
    if layout is not None and floats and all(each.value.ndim < 2 for each in layout.axes):
        return layout if max(floats) <= len(layout.samples) else None
    return layout


def _is_data(slot: ExternalTensor) -> bool:
    value = slot.value
    dense = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested
    return dense and value.ndim > 0 and not slot.has_history


def _intact(batch: Batch) -> dict[int, torch.Tensor]:
    pairs = enumerate(zip(batch.tensors, batch.versions, strict=True))
    return {number: each for number, (each, version) in pairs if version_of(each) == version}


def _matched_size(slots: list[ExternalTensor], batch: Batch) -> int:
    sources = [
        (each, axis)
        for each in _intact(batch).values()
        for axis, size in enumerate(each.shape[: 1 if batch.stacked else 2])
        if size == len(batch.indices)
    ]
    matched = (s for s in slots if any(axis_in(s.value, *each) is not None for each in sources))
    return sum(each.value.numel() for each in matched)


def _lay_out(slots: list[ExternalTensor], batch: Batch, deadline: Deadline) -> Layout | None:
    try:
        indices = [operator.index(each) for each in batch.indices]
    except TypeError:  # The data set has keys of its own.
        return None
    tensors, count = _intact(batch), len(indices)
    if batch.stacked:
        own_axes = {number: 0 for number, each in tensors.items() if len(each) == count}
        samples = [{each} for each in range(count)]
    elif count <= _MOST_SAMPLES:
        own_axes, samples = find_placement(batch, tensors, deadline)
    else:
        return None
    axes = {}
    for slot in slots:
        found = {axis_in(slot.value, tensors[number], axis) for number, axis in own_axes.items()}
        if len(known := [each for each in found if each is not None]) == 1:
            axes[slot] = known[0]
    return Layout(axes, samples, batch) if axes and min(indices) >= 0 else None
