"""Exact questions about a tensor's values. Each waits for the device, so none is for every step."""

import ctypes
import math

import torch
from torch import Tensor

from gradaudit.torch_internals.tensors import (
    inner_tensors,
    is_symbolic_zero,
    local_part,
    sparse_values,
    wraps_tensors,
)


def real_values(tensor: Tensor) -> Tensor:
    """The numbers in a sparse, complex or ordinary tensor, as an ordinary real one."""
    if type(tensor) is not Tensor:
        tensor = local_part(tensor)
        if wraps_tensors(type(tensor)) and type(tensor).__name__ != "AsyncCollectiveTensor":
            parts = [real_values(each).flatten() for each in inner_tensors(tensor)]
            return torch.cat([each.float() for each in parts])
    ordinary = tensor.dtype is torch.float32 and tensor.layout is torch.strided
    if ordinary and not (tensor.requires_grad or tensor.is_nested):
        return tensor
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = sparse_values(tensor)
    elif tensor.is_nested or tensor.layout != torch.strided:
        tensor = tensor.values()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def extremes(tensor: Tensor) -> tuple[float, float]:
    """The least and the greatest value. Both are NaN if any value is."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_meta:
        return 0.0, 0.0
    values = real_values(tensor)
    if values.numel() == 0 or is_symbolic_zero(values):
        return 0.0, 0.0
    if values.is_contiguous():
        low, high = torch.aminmax(values)
    else:  # `aminmax` would copy it.
        low, high = values.amin(), values.amax()
    return low.item(), high.item()


def is_finite(tensor: Tensor) -> bool:
    return all(map(math.isfinite, extremes(tensor)))


def has_nan(tensor: Tensor) -> bool:
    return math.isnan(extremes(tensor)[0])


def host_bytes(tensor: Tensor) -> bytes:
    """A tensor's memory, read without NumPy, which a rank need not have."""
    on_host = tensor.cpu().contiguous()
    return ctypes.string_at(on_host.data_ptr(), on_host.nbytes)
