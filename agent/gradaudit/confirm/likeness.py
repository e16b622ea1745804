"""Whether a tensor that differs from the job's is an edit of it, or other data altogether."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradaudit.diagnose.rows.matching import equal_values

_COMPARED = 1 << 15
# A run of values with so many bits does not recur by chance.
_BITS, _LONGEST_RUN = 40, 24
_FEWEST = 16


def are_equal(saved: Tensor, now: Tensor) -> bool:
    """Apart from their devices, and from the width of floats."""
    plain = now.layout == torch.strided and not now.is_nested
    return plain and saved.shape == now.shape and bool(equal_values(now.detach(), saved).all())


def may_be_an_edit(saved: Tensor, now: Tensor) -> bool:
    """A setting, a mask or a fill has too few values to be data."""
    values = _values(saved)
    return len(values) < _FEWEST or len(set(values)) <= 4 or is_the_same_data([saved], [now])


def is_the_same_data(saved: Sequence[Tensor], now: Sequence[Tensor]) -> bool:
    """Judged by the tensor that tells most. It may be padded, filtered or rescaled differently."""
    lengths = {each: _run_length(each) for each in saved}
    runs = {each: _runs(each, length) for each, length in lengths.items()}
    telling = max(runs, key=lambda each: len(runs[each]), default=None)
    if telling is None or len(runs[telling]) < 2:
        return False
    return any(
        2 * len(runs[telling] & _runs(each, lengths[telling])) >= len(runs[telling])
        or _rises_and_falls_alike(telling, each)
        for each in now
    )


def _flat(tensor: Tensor) -> Tensor:
    first = tensor.detach().reshape(-1)[:_COMPARED].cpu()
    return (first.abs() if first.is_complex() else first).double()


def _values(tensor: Tensor) -> list[float]:
    return _flat(tensor).nan_to_num().tolist()


def _run_length(tensor: Tensor) -> int:
    bits = math.log2(max(2, len(set(_values(tensor)))))
    return max(2, min(_LONGEST_RUN, math.ceil(_BITS / bits), tensor.numel() // 4))


def _runs(tensor: Tensor, length: int) -> set[tuple[float, ...]]:
    values = _values(tensor)
    return set(zip(*(values[start:] for start in range(length)), strict=False))


def _rises_and_falls_alike(saved: Tensor, now: Tensor) -> bool:
    if saved.shape != now.shape:
        return False
    first, second = _flat(saved).diff(), _flat(now).diff()
    telling = first.isfinite() & (first != 0)
    agree = (first.sign() == second.sign())[telling]
    return len(agree) >= _FEWEST and bool(agree.double().mean() > 0.9)
