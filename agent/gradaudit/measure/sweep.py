"""Digests of a moving slice of the weights, so that replicas compare every value in turn."""

import functools
import zlib
from collections import deque
from collections.abc import Sequence

from torch import Tensor

from gradaudit.measure.readings import Readings
from gradaudit.tensors.checksums import bit_sum, in_memory_order
from gradaudit.torch_internals.tensors import local_part
from gradaudit_protos.v1.ingest_pb2 import SliceDigests

# One slice in so many rounds. A whole sweep takes 960.
_EVERY = 16
_SLICES = 60


class Sweep:
    """The parameters count as one row of values, which every rank cuts at the same places."""

    def __init__(self, parameters: Sequence[Tensor], digests: deque[SliceDigests]) -> None:
        self._parameters = parameters
        self._digests = digests
        # For each slice: the position of each parameter in it, and the values that it has there.
        self._slices: list[list[tuple[int, slice]]] = [[] for _ in range(_SLICES)]
        width = -(-sum(local_part(each).numel() for each in parameters) // _SLICES)
        offset = 0
        for position, parameter in enumerate(map(local_part, parameters)):
            for number in range(offset // width, (offset + parameter.numel() - 1) // width + 1):
                start = number * width - offset
                self._slices[number].append((position, slice(max(0, start), start + width)))
            offset += parameter.numel()

    def advance(self, number: int, readings: Readings) -> None:
        """Call it in each round, before the read."""
        if number % _EVERY == _EVERY - 1 and (parts := self._slices[number // _EVERY % _SLICES]):
            flat = ((in_memory_order(local_part(self._parameters[at])), part) for at, part in parts)
            sums = [bit_sum(values[part]) for values, part in flat]
            readings.ask(sums, functools.partial(self._send, number, [at for at, _ in parts]))

    def _send(self, number: int, positions: list[int], read: list[bytes]) -> None:
        values = map(zlib.crc32, read)
        self._digests.append(SliceDigests(round=number, parameters=positions, values=values))
