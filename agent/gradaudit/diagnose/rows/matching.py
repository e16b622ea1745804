"""Recognising, by their values, a loader's batch in a step."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gradaudit.deadline import Deadline
from gradaudit.tensors.values import host_bytes

_CORRELATION = 1 - 1e-6
# Fewer values lie on a line too easily.
_FEWEST_FOR_A_LINE = 16
# The label that torch's losses leave out.
IGNORED = -100
_MOST_PIECES = 1 << 17


def axis_in(used: Tensor, delivered: Tensor, axis: int) -> int | None:
    """The axis of `used` that is `axis` of `delivered`, if the script made one from the other.

    It may have moved, cast, rescaled, flattened or transposed it, cut off an end, or set
    labels to be ignored.
    """
    ours = delivered.movedim(axis, 0)
    found = []
    for candidate, size in enumerate(used.shape[:2]):
        theirs = used.movedim(candidate, 0)
        if size == len(ours) and any(_alike(theirs, each) for each in _forms(ours, theirs)):
            found.append(candidate)
    return found[0] if len(found) == 1 or (found and len(ours) == 1) else None


def _forms(whole: Tensor, like: Tensor) -> Iterator[Tensor]:
    if whole.numel() == like.numel():
        yield whole.reshape(like.shape)
    else:
        yield from corners(whole, like)


def corners(whole: Tensor, part: Tensor) -> Iterator[Tensor]:
    sizes = list(zip(whole.shape, part.shape, strict=False))
    if whole.ndim == part.ndim and all(0 < small <= large for large, small in sizes):
        yield whole[tuple(slice(small) for _, small in sizes)]
        yield whole[tuple(slice(-small, None) for _, small in sizes)]


def _alike(used: Tensor, delivered: Tensor) -> bool:
    if (equal := equal_values(used, delivered)).all():
        return True
    if used.dtype == torch.int64 and used.ndim > 1:
        return bool((equal | (used == IGNORED)).all() and equal.sum() >= _FEWEST_FOR_A_LINE)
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


def find_pieces(
    tensor: Tensor, samples: list[list[Tensor]], deadline: Deadline
) -> list[int | None]:
    """For each slice of its first axis, the one sample that has those values.

    So it may join samples end to end, or leave some out. Empty if a slice is no sample's.
    """
    shape, labels = tensor.shape[1:], tensor.ndim == 1 and not tensor.is_floating_point()
    if labels or tensor.is_complex() or not tensor.numel() or len(tensor) > _MOST_PIECES:
        return []

    def pieces(values: Tensor) -> list[bytes]:
        data, size = host_bytes(values.to(tensor.dtype)), tensor[0].nbytes
        return [data[start : start + size] for start in range(0, len(data), size)]

    owners: dict[bytes, int | None] = {}
    for number, own in enumerate(samples):
        deadline.check()
        alike = (each for each in own if each.is_floating_point() == tensor.is_floating_point())
        for values in (each for each in alike if shape in (each.shape, each.shape[1:])):
            for piece in pieces(values):
                owners[piece] = number if owners.get(piece, number) == number else None
    wanted = pieces(tensor)
    return [owners[each] for each in wanted] if owners.keys() >= set(wanted) else []


def equal_values(used: Tensor, original: Tensor) -> Tensor:
    if used.is_complex() != original.is_complex():
        return torch.tensor(False)
    if original.is_floating_point() and not used.is_floating_point():
        return torch.tensor(False)
    cast = original.to(used.device, used.dtype)
    return (used == cast) | (used.isnan() & cast.isnan())
