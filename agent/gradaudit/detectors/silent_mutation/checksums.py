"""A cheap checksum of a tensor's bits, to tell whether it has changed."""

import ctypes
import functools
import zlib

import torch
from torch import Tensor

_DIRECT_BYTES = 1 << 16
_ROW_BYTES = 1 << 10


def compact(tensor: Tensor) -> Tensor:
    """The tensor without the repeats of `expand`, so that it can be read cheaply and written."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(0, 1 if stride == 0 else None) for stride in tensor.stride())]


def checksum(tensor: Tensor) -> int:
    size, strides = tensor.nbytes, tensor.stride()
    dense = tensor.is_contiguous() or strides == (1, tensor.shape[0])
    if dense and size <= _DIRECT_BYTES and tensor.is_cpu:
        return zlib.crc32(ctypes.string_at(tensor.data_ptr(), size))
    tensor = compact(tensor.detach()).resolve_conj().resolve_neg()
    in_memory_order = tensor.permute(sorted(range(tensor.ndim), key=lambda d: -strides[d]))
    data = in_memory_order.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    rows, rest = divmod(data.numel(), _ROW_BYTES)
    weights = _weights(data.device, max(rows, _ROW_BYTES).bit_length())
    # Each row has its own weight, so that moving values about changes the sum too.
    sums = data[: rows * _ROW_BYTES].view(torch.int64).view(rows, _ROW_BYTES // 8).sum(1)
    total = (sums * weights[:rows]).sum()
    return int(total + (data[-rest:] * weights[:rest]).sum() if rest else total)


@functools.lru_cache(maxsize=64)
def _weights(device: torch.device, bits: int) -> Tensor:
    return torch.arange(1, 2 << bits, 2, device=device) * 2_654_435_761
