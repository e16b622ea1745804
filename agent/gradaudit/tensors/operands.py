"""A tensor as a finding describes it: its shape and range, never its contents."""

import math

from torch import Tensor

from gradaudit.tensors.values import is_finite, real_values
from gradaudit.torch_internals.tensors import is_freed
from gradaudit_protos.v1.ingest_pb2 import Operand


def describe(tensor: Tensor, name: str) -> Operand:
    operand = Operand(name=name, shape=tensor.shape, dtype=str(tensor.dtype).removeprefix("torch."))
    if is_freed(tensor):
        return operand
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
