"""A few exact values from each parameter, which replicas compare in every step."""

import itertools
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradaudit.measure.flat_copies import FlatCopies
from gradaudit.torch_internals.tensors import is_dtensor, local_part

_SAMPLED_VALUES = 1 << 13
_SHORTEST_SAMPLE = 8


class Fingerprint:
    """Sums would differ with hardware and threads."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        dense = {
            name: each
            for name, each in parameters.items()
            if type(each) is torch.nn.Parameter or is_dtensor(each)
            if each.layout == torch.strided and local_part(each).numel()
        }
        self.names = sorted(dense, key=lambda name: str(dense[name].dtype))
        self._parameters = [dense[name] for name in self.names]
        self._sharded = any(map(is_dtensor, self._parameters))
        self._addresses: list[int] = []
        self._copies = FlatCopies([])
        self._sizes: list[int] = []

    def sample(self) -> list[Any]:
        parameters = [*map(local_part, self._parameters)] if self._sharded else self._parameters
        addresses = list(map(Tensor.data_ptr, parameters))
        if addresses != self._addresses:  # The script may have rebound `.data`.
            self._addresses = addresses
            length = max(_SHORTEST_SAMPLE, _SAMPLED_VALUES // max(1, len(self._parameters)))
            views = [_middle_of(each, length) for each in parameters]
            self._copies, self._sizes = FlatCopies(views), [each.nbytes for each in views]
        return self._copies.copy()

    def release_memory(self) -> None:
        """Its views would keep the weights where they were before a move or a cast."""
        self._addresses, self._copies = [], FlatCopies([])

    def parameter_digests(self, samples: bytes) -> bytes:
        bounds = itertools.pairwise(itertools.accumulate(self._sizes, initial=0))
        return b"".join([zlib.crc32(samples[a:b]).to_bytes(4, "big")[:2] for a, b in bounds])


def _middle_of(parameter: Tensor, length: int) -> Tensor:
    """A run of values in memory order, on which DDP requires its ranks to agree."""
    values = parameter.data
    values = values.permute(sorted(range(values.ndim), key=lambda d: -values.stride()[d]))
    while not values.is_contiguous():
        values = values[len(values) // 2]
    start = max(0, (values.numel() - length) // 2)
    return values.view(-1)[start : start + length]
