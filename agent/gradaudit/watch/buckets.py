"""Cutting DDP's flat buckets into layers, so that each layer's gradient has a norm of its own."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gradaudit.watch import measurement
from gradaudit.watch.measurement import Scan
from gradaudit.watch.network import Network

# Each part costs a few microseconds a step, so beyond this many neighbouring layers share one.
_MOST_PARTS = 64


class _Cut(NamedTuple):
    parameters: Sequence[Tensor]
    parts: list[list[Tensor]]
    sizes: list[int]
    total: int


class Buckets:
    def __init__(self, network: Network) -> None:
        layers = {key: name.rpartition(".")[0] for key, name in network.names.items()}
        order = {layer: place for place, layer in enumerate(dict.fromkeys(layers.values()))}
        self._part_of = {
            key: order[layer] * _MOST_PARTS // len(order) for key, layer in layers.items()
        }
        # By the id of a bucket's first parameter.
        self._cuts: dict[int, _Cut] = {}

    def scan(self, buffer: Tensor, parameters: Sequence[Tensor], *, exactly: bool) -> list[Scan]:
        cut = self._cuts.get(id(parameters[0]))
        known = cut is not None and len(cut.parameters) == len(parameters)
        if cut is None or not (known and all(map(operator.is_, cut.parameters, parameters))):
            cut = self._cuts[id(parameters[0])] = self._cut(parameters)
        if buffer.is_sparse or buffer.is_complex() or not 0 < buffer.numel() == cut.total:
            return [measurement.scan(buffer, parameters, exactly=exactly)]
        largest = measurement.largest_of(buffer) if exactly else None
        return measurement.scan_parts(buffer.split_with_sizes(cut.sizes), cut.parts, largest)

    def _cut(self, parameters: Sequence[Tensor]) -> _Cut:
        runs = itertools.groupby(parameters, lambda each: self._part_of.get(id(each)))
        parts = [list(run) for _, run in runs]
        sizes = [sum(each.numel() for each in part) for part in parts]
        return _Cut(parameters, parts, sizes, sum(sizes))
