"""A weight that lies in pieces on several ranks."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

# A replay holds a sharded model whole only up to this size. Its capsule then has the weights too.
MAX_WHOLE_BYTES = 64 << 20


@dataclass(frozen=True, eq=False, slots=True)
class ShardedWeight:
    # What the script's optimizer has of it. FSDP1 joins several weights into one parameter.
    parameter: Tensor
    # The object that forward finds in the module, if the script can have kept hold of it.
    in_forward: Tensor | None
    # Each module that has it, with its name there. A tied weight has several.
    holders: Sequence[tuple[nn.Module, str]]
    # As forward uses it. Under tensor parallelism, of this rank's part.
    shape: Sequence[int]
    dtype: torch.dtype
    # This rank's piece, and the length of each piece in order, by the global rank that has it.
    own: Tensor
    lengths: Mapping[int, int]
    # The dimension along which it is cut, or None if its memory is.
    dim: int | None = None
    strides: Sequence[int] | None = None
    # Under tensor parallelism, this makes the DTensor of this rank's part.
    distribute: Callable[[Tensor], Tensor] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def piece_lengths(ranks: Sequence[int], each: int, start: int, end: int) -> dict[int, int]:
    """How much of the range from `start` to `end` each rank has, where all have `each` in turn."""
    return {
        rank: max(0, min(end, (place + 1) * each) - max(start, place * each))
        for place, rank in enumerate(ranks)
    }


def fit_whole(weights: Sequence[ShardedWeight]) -> bool:
    return sum(each.nbytes for each in weights) <= MAX_WHOLE_BYTES
