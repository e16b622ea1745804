"""Where a collate function of the script's has put each sample."""

import contextlib
import copy
import functools
import multiprocessing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from gradaudit.deadline import Deadline
from gradaudit.diagnose.rows.matching import corners, equal_values, find_pieces
from gradaudit.hooks.events import Receiver
from gradaudit.hooks.loaders import Batch, tensors_of
from gradaudit.hooks.route import ROUTE
from gradaudit.tensors import nested

_DEPTH = 4
# Matching samples to places takes the square of this many comparisons.
_MOST_SAMPLES = 256
# Masking at random leaves more than this share of a sample's tokens, if it has this many.
_UNMASKED, _FEWEST_TOKENS = 0.6, 8
# Fewer samples keep their order by chance too easily.
_FEWEST_FOR_AN_ORDER = 4


class Placement(NamedTuple):
    # By a tensor's number in the batch: the axis that counts its samples.
    axes: dict[int, int]
    # For each place along it, the samples that may lie there. Equal ones cannot be told apart.
    samples: list[set[int]]
    # For a tensor that has no such axis: the place that each slice of its first belongs to.
    pieces: Mapping[int, Sequence[int | None]]

    def is_complete(self, tensors: Mapping[int, Tensor]) -> bool:
        whole = len(self.axes) == len(tensors) and all(len(each) == 1 for each in self.samples)
        return whole or bool(self.pieces)

    def covered(self, tensors: Mapping[int, Tensor]) -> int:
        return sum(tensors[number].numel() for number in (*self.axes, *self.pieces))


_NOWHERE = Placement({}, [], {})


class _Sample(NamedTuple):
    own: list[Tensor]
    # What the collate function makes of it alone.
    collated: Sequence[Tensor] = ()


def find_placement(batch: Batch, tensors: dict[int, Tensor], deadline: Deadline) -> Placement:
    """It has no axes unless the values show a place for every sample."""
    tensors = {number: each.cpu() for number, each in tensors.items()}
    found = _NOWHERE
    if batch.is_stream and batch.samples is None:
        return _by_shape(tensors, len(batch.indices))
    if batch.samples is not None and len(batch.samples) == len(batch.indices):
        samples = [_Sample(list(_leaves(each, _DEPTH))) for each in batch.samples]
        found = _place(tensors, samples, deadline)
    if found.samples and found.is_complete(tensors):
        return found
    tried = _try_in_worker(batch, tensors, deadline)
    return tried if tried.covered(tensors) >= found.covered(tensors) else found


def _by_shape(tensors: dict[int, Tensor], count: int) -> Placement:
    """A worker's stream cannot be read again, so any sample of the batch may lie anywhere."""
    fitting = {n: x.shape[:2] for n, x in tensors.items() if x.shape[:2].count(count) == 1}
    axes = {number: shape.index(count) for number, shape in fitting.items()}
    return Placement(axes, [set(range(count)) for _ in range(count)], {})


def _try_in_worker(batch: Batch, tensors: dict[int, Tensor], deadline: Deadline) -> Placement:
    """In a process of its own, so that the data set, the collate function and the random
    generators of this one stay untouched."""
    dataset, indices, collate = batch.dataset(), batch.indices, batch.collate()
    if batch.is_stream:
        dataset, indices = batch.samples, list(range(len(indices)))
    forks = multiprocessing.get_start_method(allow_none=True) in (None, "fork")
    if dataset is None or collate is None or not forks or deadline.left < 1:
        return _NOWHERE
    seconds = min(deadline.left, 3600) / 2
    copies = {number: each.clone() for number, each in tensors.items()}  # Not in pinned memory.
    try:
        with ROUTE.diverted_to(_Ignoring(), traced=False):
            loader = DataLoader(
                dataset,
                batch_sampler=[indices],
                num_workers=1,
                collate_fn=functools.partial(_try, collate, copies, Deadline(seconds)),
                timeout=seconds,
                multiprocessing_context="fork",
                generator=torch.Generator(),
            )
            (placement,) = loader
        return Placement(*placement)
    except Exception:  # The user's code has run.
        return _NOWHERE


class _Ignoring(Receiver):
    replaying = True


def _try(
    collate: Callable[[Any], Any], tensors: dict[int, Tensor], deadline: Deadline, loaded: list[Any]
) -> Placement:
    def collated(chosen: list[Any]) -> dict[int, Tensor]:
        return dict(enumerate(tensors_of(collate(copy.deepcopy(chosen)))))

    samples = []
    for each in loaded:
        alone: list[Tensor] = []
        with contextlib.suppress(Exception):  # It may need several.
            made = nested.find(collate([copy.deepcopy(each)]))
            alone = [x.squeeze(axis) for x in made for axis in (0, 1) if x.shape[axis:][:1] == (1,)]
        samples.append(_Sample(list(_leaves(each, _DEPTH)), alone))
    found = _place(tensors, samples, deadline)
    count = len(loaded)
    in_order = [{number} for number in range(count)]
    contradicted = not all(map(set.issubset, in_order, found.samples))
    if found.is_complete(tensors) or contradicted or count < _FEWEST_FOR_AN_ORDER:
        return found
    # Augmentation has made other samples this time. They still show whether it keeps their order.
    with contextlib.suppress(Exception):
        again = collated(loaded)
        kept = _match(again, samples, deadline)
        if kept.samples == in_order and again.keys() == tensors.keys():
            fits = all(tensors[n].shape[axis] == count for n, axis in kept.axes.items())
            if fits and kept == _match(collated(loaded[::-1]), samples[::-1], deadline):
                return kept
    return found


def _place(tensors: dict[int, Tensor], samples: list[_Sample], deadline: Deadline) -> Placement:
    found = _match(tensors, samples, deadline)
    if found.samples and found.is_complete(tensors):
        return found
    own = [each.own for each in samples]
    pieces = {n: places for n, x in tensors.items() if (places := find_pieces(x, own, deadline))}
    in_pieces = Placement({}, [{each} for each in range(len(samples))], pieces)
    return in_pieces if in_pieces.covered(tensors) > found.covered(tensors) else found


def _match(tensors: dict[int, Tensor], samples: list[_Sample], deadline: Deadline) -> Placement:
    if len(samples) > _MOST_SAMPLES:
        return _NOWHERE
    everyone = set(range(len(samples)))
    axes, possible = {}, [set(everyone) for _ in samples]
    for number, tensor in tensors.items():
        fits = {
            axis: [_fitting(place, samples, deadline) for place in tensor.unbind(axis)]
            for axis, size in enumerate(tensor.shape[:2])
            if size == len(samples)
        }
        whole = [a for a, each in fits.items() if all(each) and set().union(*each) == everyone]
        if len(whole) == 1:
            axes[number] = whole[0]
            possible = [a & b for a, b in zip(possible, fits[whole[0]], strict=True)]
    if not axes or any(possible.count(each) != len(each) for each in possible):
        return _NOWHERE
    # A mask or labels, which the function has made for the tensor whose shape they have.
    by_shape = {tensors[number].shape[:2]: axis for number, axis in axes.items()}
    for number, tensor in tensors.items():
        if tensor.ndim == 2 and not tensor.is_floating_point() and tensor.shape in by_shape:
            axes.setdefault(number, by_shape[tensor.shape])
    return Placement(axes, possible, {})


def _fitting(place: Tensor, samples: list[_Sample], deadline: Deadline) -> set[int]:
    """The samples that fill most of this place. A shorter one may be its beginning by chance."""
    deadline.check()
    filled = []
    for sample in samples:
        own = [_filled(place, each, masked=True) for each in sample.own]
        collated = [_filled(place, each, masked=False) for each in sample.collated]
        filled.append(max(own + collated, default=0))
    most = max(filled)
    return {number for number, each in enumerate(filled) if each == most > 0}


def _filled(place: Tensor, values: Tensor, *, masked: bool) -> int:
    """With `masked`, some tokens may have been replaced."""
    count = max((int(equal_values(x, values).sum()) for x in corners(place, values)), default=0)
    tokens = masked and place.dtype == torch.int64 and values.numel() >= _FEWEST_TOKENS
    return count if count >= values.numel() * (_UNMASKED if tokens else 1) else 0


def _leaves(sample: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(sample, Tensor):
        if type(sample) is Tensor and sample.layout == torch.strided:
            yield sample.detach().cpu()
    elif hasattr(sample, "__array__") and hasattr(sample, "tolist"):
        yield from _leaves(sample.tolist(), depth)
    elif isinstance(sample, Mapping) and depth:
        for each in sample.values():
            yield from _leaves(each, depth - 1)
    elif isinstance(sample, int | float | list | tuple):
        with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
            yield torch.tensor(sample, dtype=torch.float64 if _has_floats(sample) else None)
        if isinstance(sample, list | tuple) and depth and len(sample) <= 16:
            for each in sample:
                yield from _leaves(each, depth - 1)
    elif depth:
        for each in nested.find(sample):
            yield from _leaves(each, 0)


def _has_floats(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, float)
