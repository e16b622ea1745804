"""A few numbers that stand for a large tensor in sums, norms and dot products."""

import functools
import math
import zlib

import torch
from torch import Tensor

from gradaudit.tensors.values import real_values

WIDTH = 256


def sketch(tensor: Tensor, name: str = "") -> Tensor:
    """It is linear, and keeps norms to about 5%. Tensors of one name must have one shape."""
    values = real_values(tensor.to_dense() if tensor.is_sparse else tensor).reshape(-1)
    rows, rest = divmod(len(values), WIDTH)
    signs = _signs(values.device, (rows + 1).bit_length()).roll(zlib.crc32(name.encode()) % 509)
    with torch.no_grad(), torch.autocast(values.device.type, enabled=False):
        whole = values[: rows * WIDTH].view(rows, WIDTH)
        total = values.new_zeros(WIDTH, dtype=torch.float32)
        for start in range(0, rows, _ROWS_AT_ONCE):
            part = whole[start : start + _ROWS_AT_ONCE].float()
            total += signs[start : start + len(part)] @ part
        total[:rest] += signs[rows] * values[rows * WIDTH :].float()
    return total.roll(zlib.crc32(name.encode()) % WIDTH)


_ROWS_AT_ONCE = 1 << 14


@functools.lru_cache(maxsize=32)
def _signs(device: torch.device, bits: int) -> Tensor:
    generator = torch.Generator().manual_seed(bits)
    signs = torch.randint(2, (1 << max(bits, 9),), generator=generator, device="cpu") * 2.0 - 1
    return signs.to(device, torch.float32)


def difference(actual: Tensor, right: Tensor) -> float:
    """Relative to `right`. NaN where that is 0."""
    size = float(right.double().norm())
    return float((actual.double() - right.double()).norm()) / size if size else math.nan


def difference_in_direction(actual: Tensor, right: Tensor) -> float:
    """The same, after the common factor that fits best. That one is only a change of rate."""
    actual, right = actual.double(), right.double()
    size = float(actual @ actual)
    return difference(actual * float(actual @ right) / size, right) if size else math.nan
