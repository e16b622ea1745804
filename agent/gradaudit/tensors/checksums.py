"""A few bytes that change when a tensor does, computed on its device and equal on all hardware."""

import torch
from torch import Tensor

from gradaudit.tensors.values import real_values

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLED = 256


def in_memory_order(tensor: Tensor) -> Tensor:
    """Flat, and without a copy unless the values have gaps between them."""
    values = tensor.detach()
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.ndim), key=lambda d: -values.stride()[d]))
    return values.reshape(-1)


def bit_sum(flat: Tensor) -> Tensor:
    """The values' bits, added as integers that wrap around. Any change to one value alters it."""
    bits = _bits(flat)
    return bits.sum(0, keepdim=True, dtype=bits.dtype)


def checksum(tensor: Tensor) -> Tensor:
    """A sum over all values, and some of them as they are, since a sum misses their order."""
    bits = _bits(in_memory_order(tensor))
    return torch.cat([bit_sum(bits), bits[:: len(bits) // _SAMPLED + 1]])


def _bits(flat: Tensor) -> Tensor:
    flat = real_values(flat).reshape(-1) if flat.is_complex() else flat.resolve_neg()
    return flat.view(_INTEGERS[flat.itemsize])
