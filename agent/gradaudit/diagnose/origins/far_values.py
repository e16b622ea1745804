"""Where an operand got so large that an operation overflowed on it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit.sites import Place
from gradaudit.tensors.values import extremes, real_values
from gradaudit.torch_internals.tensors import base_of, reserve_storage_key, storage_key

# No healthy activation or weight is this large. The usual masks, such as -1e9, stay below it.
_FAR = 1e10
_NAMED_INDICES = 4


class FarValue(NamedTuple):
    """A finite value far out of range, where it first showed. One of the three places is set."""

    magnitude: float
    argument: str = ""
    tensor: str = ""
    op: str = ""
    place: Place = Place()
    # The first indices of the tensor's first dimension that hold such a value.
    indices: Sequence[int] = ()
    # They are a few rows of a table, so only the samples that look them up get it.
    looked_up: bool = False


class FarValues:
    """It follows such values through a replay by their storage, as the taint does."""

    def __init__(self, source_of: Callable[[Tensor], tuple[str, str]]) -> None:
        """`source_of` gives the argument and the name of a tensor that the replay started from."""
        self._source_of = source_of
        self._known: dict[int, tuple[object, FarValue]] = {}

    def note(
        self,
        output: Tensor,
        bounds: tuple[float, float],
        operands: Sequence[Tensor],
        made_here: Callable[[], tuple[str, Place]],
    ) -> None:
        if (magnitude := _magnitude(output, bounds)) >= _FAR and storage_key(output):
            op, place = made_here()
            far = self.behind(operands) or FarValue(magnitude, op=op, place=place)
            if op == "embedding" and far.tensor and len(far.indices) < _NAMED_INDICES:
                far = far._replace(looked_up=True)
            self._known[storage_key(output)] = (reserve_storage_key(output), far)

    def note_copy(self, tensor: Tensor, copy: Tensor) -> None:
        if far := self.behind([tensor]):
            self._known[storage_key(copy)] = (reserve_storage_key(copy), far)

    def behind(self, operands: Sequence[Tensor]) -> FarValue | None:
        """Where the largest of these operands got its size, if that is far out of range."""
        sizes = [(_magnitude(each, extremes(each)), each) for each in operands]
        magnitude, largest = max(sizes, key=lambda each: each[0], default=(0.0, None))
        if largest is None or magnitude < _FAR:
            return None
        if known := self._known.get(storage_key(largest)):
            return known[1]
        argument, name = self._source_of(largest)
        if not (argument or name):
            return None
        return FarValue(magnitude, argument, name, indices=_indices(largest))


def _magnitude(tensor: Tensor, bounds: tuple[float, float]) -> float:
    """0 for a tensor that is not finite. A mask filled with its dtype's least value is ordinary."""
    low, high = bounds
    if max(-low, high) < _FAR or not (math.isfinite(low) and math.isfinite(high)):
        return 0.0
    return max(high, -low if low > torch.finfo(real_values(tensor).dtype).min / 4 else 0.0)


def _indices(tensor: Tensor) -> list[int]:
    """Of the tensor that owns the memory, since a layer may read its weight transposed."""
    whole = real_values(tensor if (base := base_of(tensor)) is None else base)
    if not whole.ndim:
        return []
    far = (whole.abs() >= _FAR).reshape(len(whole), -1).any(1)
    indices: list[int] = far.nonzero()[:_NAMED_INDICES, 0].tolist()
    return indices
