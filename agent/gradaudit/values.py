"""Exact questions about a tensor's values. Each waits for the device, so none is for every step."""

import ctypes
import math

import torch
from torch import Tensor

from gradaudit.torch_internals.tensors import sparse_values
from gradaudit_protos.v1.ingest_pb2 import Operand


def real_values(tensor: Tensor) -> Tensor:
    """The numbers in a sparse, complex or ordinary tensor, as an ordinary real one."""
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
    if values.numel() == 0:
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


def describe(tensor: Tensor, name: str) -> Operand:
    operand = Operand(name=name, shape=tensor.shape, dtype=str(tensor.dtype).removeprefix("torch."))
    values = real_values(tensor)
    operand.zeros = values.numel() - int(values.count_nonzero())
    if not is_finite(values):
        operand.nans = int(values.isnan().count_nonzero())
        operand.infs = int(values.isinf().count_nonzero())
        if operand.nans + operand.infs < values.numel():
            low = values.nan_to_num(math.inf, math.inf, math.inf).min()
            operand.min = float(low)
            operand.max = float(values.nan_to_num(-math.inf, -math.inf, -math.inf).max())
    elif values.numel():
        operand.min, operand.max = float(values.min()), float(values.max())
    return operand


def host_bytes(tensor: Tensor) -> bytes:
    """A tensor's memory, read without NumPy, which a rank need not have."""
    on_host = tensor.cpu().contiguous()
    return ctypes.string_at(on_host.data_ptr(), on_host.nbytes)
