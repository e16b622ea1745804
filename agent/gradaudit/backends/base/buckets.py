"""Cutting DDP's flat buckets into layers, so that each layer's gradient has a norm of its own."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gradaudit.measure import measurement
from gradaudit.measure.measurement import Scan
from gradaudit.model.network import Network
from gradaudit.torch_internals.distributed import GradBucket

# Each part costs a few microseconds a step, so beyond this many neighbouring layers share one.
_MOST_PARTS = 64


class _Cut(NamedTuple):
    parts: list[list[Tensor]]
    # They keep the bucket's memory alive, so no other bucket can get its address.
    views: Sequence[Tensor]


class Buckets:
    def __init__(self, network: Network) -> None:
        layers = {key: name.rpartition(".")[0] for key, name in network.names.items()}
        order = {layer: place for place, layer in enumerate(dict.fromkeys(layers.values()))}
        self._part_of = {
            key: order[layer] * _MOST_PARTS // len(order) for key, layer in layers.items()
        }
        # By the bucket's index.
        self._cuts: dict[int, _Cut] = {}

    def scan(self, bucket: GradBucket, exactly: bool, settled: bool) -> Scan:
        """Until the buckets have `settled`, nothing is kept: DDP frees them to reorder them."""
        buffer, index = bucket.buffer(), bucket.index()
        if buffer.requires_grad:  # The backward creates a graph.
            buffer = buffer.detach()
        cut = self._cuts.get(index)
        if cut is None or buffer.is_sparse or cut.views[0].data_ptr() != buffer.data_ptr():
            self._cuts.pop(index, None)
            if (cut := self._cut(buffer.detach(), bucket.parameters())) is None:
                return measurement.scan(buffer, bucket.parameters(), exactly=exactly)
            if settled:
                self._cuts[index] = cut
        largest = measurement.largest_of(buffer) if exactly else None
        return tuple.__new__(Scan, (cut.parts, measurement.norms_of(cut.views), largest))

    def _cut(self, buffer: Tensor, parameters: Sequence[Tensor]) -> _Cut | None:
        runs = itertools.groupby(parameters, lambda each: self._part_of.get(id(each)))
        parts = [list(run) for _, run in runs]
        sizes = [sum(each.numel() for each in part) for part in parts]
        if buffer.is_sparse or buffer.is_complex() or not 0 < buffer.numel() == sum(sizes):
            return None
        return _Cut(parts, buffer.split_with_sizes(sizes))
