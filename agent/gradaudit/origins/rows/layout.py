"""Which row of the data set lies at each place of a step's batch."""

import multiprocessing
import operator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from gradaudit.host.batches import BATCHES, Batch
from gradaudit.host.deadline import Deadline
from gradaudit.host.events import ROUTE, Receiver
from gradaudit.origins.rows.matching import axis_in, sample_order
from gradaudit.origins.step import Step
from gradaudit.origins.trials import batch_of
from gradaudit.torch_internals.tensors import version_of
from gradaudit.watch.tape import ExternalTensor

# Matching samples to places takes the square of this many comparisons.
_MOST_SAMPLES = 256


class Layout(NamedTuple):
    # The step's tensors that came from the batch, each with the axis that counts its samples.
    axes: dict[ExternalTensor, int]
    rows: list[int]
    batch: Batch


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
        return layout if max(floats) <= len(layout.rows) else None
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
    tensors, count = list(_intact(batch).values()), len(indices)
    if batch.stacked:
        own_axes = {number: 0 for number, each in enumerate(tensors) if len(each) == count}
        order = list(range(count))
    elif count <= _MOST_SAMPLES:
        samples = _fetched_again(batch, deadline) if batch.samples is None else batch.samples
        own_axes, order = sample_order(tensors, samples) if len(samples) == count else ({}, [])
    else:
        return None
    axes = {}
    for slot in slots:
        found = {axis_in(slot.value, tensors[number], axis) for number, axis in own_axes.items()}
        if len(known := [each for each in found if each is not None]) == 1:
            axes[slot] = known[0]
    rows = [indices[each] for each in order]
    return Layout(axes, rows, batch) if axes and min(rows) >= 0 else None


def _fetched_again(batch: Batch, deadline: Deadline) -> list[Any]:
    """In a worker, as the first time, so that the data set of this process stays untouched."""
    dataset = batch.dataset()
    forks = multiprocessing.get_start_method(allow_none=True) in (None, "fork")
    if dataset is None or batch.is_stream or not forks or deadline.left < 1:
        return []
    before, ROUTE.receiver = ROUTE.receiver, _Unheard()
    try:
        loader = DataLoader(
            dataset,
            batch_sampler=[batch.indices],
            num_workers=1,
            collate_fn=list,
            timeout=min(deadline.left, 3600) / 2,
            multiprocessing_context="fork",
            generator=torch.Generator(),
        )
        (samples,) = loader
        return list(samples)
    except Exception:  # The user's data set has run.
        return []
    finally:
        ROUTE.receiver = before


class _Unheard(Receiver):
    replaying = True
