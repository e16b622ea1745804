"""Recognising, by their values, a loader's batch in a step and a sample in a batch."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_DEPTH = 4
_CORRELATION = 1 - 1e-6
# Fewer values lie on a line too easily.
_FEWEST_FOR_A_LINE = 16


def axis_in(used: Tensor, delivered: Tensor, axis: int) -> int | None:
    """The axis of `used` that is `axis` of `delivered`, if the script made one from the other.

    It may have moved, cast, rescaled, flattened or transposed it, or cut off an end.
    """
    ours = delivered.movedim(axis, 0)
    found = []
    for candidate, size in enumerate(used.shape[:2]):
        theirs = used.movedim(candidate, 0)
        if size == len(ours) and any(_alike(theirs, each) for each in _forms(ours, theirs)):
            found.append(candidate)
    return found[0] if len(found) == 1 else None


def _forms(whole: Tensor, like: Tensor) -> Iterator[Tensor]:
    if whole.numel() == like.numel():
        yield whole.reshape(like.shape)
    else:
        yield from _corners(whole, like)


def _corners(whole: Tensor, part: Tensor) -> Iterator[Tensor]:
    sizes = list(zip(whole.shape, part.shape, strict=False))
    if whole.ndim == part.ndim and all(0 < small <= large for large, small in sizes):
        yield whole[tuple(slice(small) for _, small in sizes)]
        yield whole[tuple(slice(-small, None) for _, small in sizes)]


def _alike(used: Tensor, delivered: Tensor) -> bool:
    if _equal(used, delivered):
        return True
    if not used.is_floating_point() or delivered.is_complex():
        return False
    first, second = used.cpu().double(), delivered.cpu().double()
    finite = first.isfinite()
    if not torch.equal(finite, second.isfinite()) or finite.sum() < _FEWEST_FOR_A_LINE:
        return False
    pair = torch.stack((first[finite], second[finite]))
    # One outlier makes any two tensors correlate, so most values must keep their order too.
    ordered = (pair[0].diff().sign() == pair[1].diff().sign()).double().mean() > 0.9
    return bool(ordered and torch.corrcoef(pair)[0, 1] > _CORRELATION)


def _equal(used: Tensor, original: Tensor) -> bool:
    if used.is_complex() != original.is_complex():
        return False
    if original.is_floating_point() and not used.is_floating_point():
        return False
    cast = original.to(used.device, used.dtype)
    return bool(((used == cast) | (used.isnan() & cast.isnan())).all())


def sample_order(tensors: list[Tensor], samples: list[Any]) -> tuple[dict[int, int], list[int]]:
    """The batch axis of each tensor that shows one, and the sample at each place along it.

    Both are empty unless the values settle every place.
    """
    leaves = [list(_leaves(each, _DEPTH)) for each in samples]
    everyone = set(range(len(samples)))
    axes, possible = {}, [set(everyone) for _ in samples]
    for number, tensor in enumerate(tensors):
        fits = {
            axis: [_fitting(place, leaves) for place in tensor.cpu().unbind(axis)]
            for axis, size in enumerate(tensor.shape[:2])
            if size == len(samples)
        }
        whole = [a for a, each in fits.items() if all(each) and set().union(*each) == everyone]
        if len(whole) == 1:
            axes[number] = whole[0]
            possible = [a & b for a, b in zip(possible, fits[whole[0]], strict=True)]
    order = [each.pop() for each in possible if len(each) == 1]
    return (axes, order) if axes and set(order) == everyone else ({}, [])


def _fitting(place: Tensor, leaves: list[list[Tensor]]) -> set[int]:
    """The samples that fill most of this place. A shorter one may be its beginning by chance."""
    filled = [
        max((x.numel() for x in own if any(_equal(c, x) for c in _corners(place, x))), default=0)
        for own in leaves
    ]
    most = max(filled)
    return {number for number, each in enumerate(filled) if each == most > 0}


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


def _has_floats(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, float)
