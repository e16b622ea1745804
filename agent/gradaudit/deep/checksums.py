"""A cheap checksum of a tensor's bits, to tell whether it has changed."""

import ctypes
import functools
import zlib

import torch
from torch import Tensor

_DIRECT_BYTES = 1 << 16
_COLUMNS = 1024


def compact(tensor: Tensor) -> Tensor:
    """The tensor without the repeats of `expand`, so that it can be read cheaply and written."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(0, 1 if stride == 0 else None) for stride in tensor.stride())]


def checksum(tensor: Tensor) -> int:
    if tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes <= _DIRECT_BYTES:
        return zlib.crc32(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
    tensor = compact(tensor.detach()).resolve_conj().resolve_neg()
    strides = tensor.stride()
    in_memory_order = tensor.permute(sorted(range(tensor.ndim), key=lambda d: -strides[d]))
    data = in_memory_order.contiguous().view(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) - len(data) % (8 * _COLUMNS)
    # Weighted sums of the rows and of the columns, so that moving values about changes it too.
    total = (data[whole:] * _weights(data.device)[: len(data) - whole]).sum()
    if whole:
        words = data[:whole].view(torch.int64).view(-1, _COLUMNS)
        rows = words.sum(1)
        total = total + (rows * torch.arange(1, 2 * len(rows), 2, device=data.device)).sum()
        total = total + (words[::16].sum(0) * _weights(data.device)[:_COLUMNS]).sum()
    return int(total)


@functools.cache
def _weights(device: torch.device) -> Tensor:
    return torch.arange(1, 16 * _COLUMNS, 2, device=device) * 2_654_435_761
