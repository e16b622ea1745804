"""How far the latest updates have moved a few of the weights. It is read only after a spike."""

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.measure.flat_copies import FlatCopies
from gradaudit.model.network import Network

_TENSORS, _VALUES = 4, 64
_KEPT = 24
_FEWEST = 6


class Moves:
    def __init__(self, network: Network) -> None:
        plain = [each for each in network.parameters.values() if _is_plain(each)]
        alike = [p for p in plain if (p.dtype, p.device) == (plain[-1].dtype, plain[-1].device)]
        # The last layer is the one that most surely trains.
        self._parameters = alike[:: -math.ceil(len(alike) / _TENSORS) or 1]
        self._addresses: list[int] = []
        self._copies = FlatCopies([])
        # Each with the count of updates that it followed.
        self._samples: deque[tuple[int, list[Any]]] = deque(maxlen=_KEPT)

    def note(self, count: int) -> None:
        """Right after an update, so that a later write of the script's is not taken for it."""
        addresses = list(map(Tensor.data_ptr, self._parameters))
        if addresses != self._addresses:  # The script has rebound `.data`.
            views = [p.data.view(-1)[:_VALUES] for p in self._parameters if _is_plain(p)]
            self._addresses, copies = addresses, FlatCopies(views)
            if _layout_of(copies) != _layout_of(self._copies):
                self._samples.clear()
            self._copies = copies
        self._samples.append((count, self._copies.copy()))

    def latest(self, count: int) -> float:
        """This update's move, as a multiple of the largest one before it. 0 if unknown."""
        copies = [list(self._copies.split(each)) for at, each in self._samples if at <= count]
        if len(copies) < _FEWEST or not copies[0]:
            return 0.0
        samples = torch.stack([torch.cat([x.cpu().double() for x in each]) for each in copies])
        *usual, move = samples.diff(dim=0).norm(dim=1).tolist()
        return float(move / max(usual)) if max(usual) > 0 else 0.0


def _layout_of(copies: FlatCopies) -> list[tuple[int, torch.dtype]]:
    return [(len(view), view.dtype) for run in copies.runs for view in run]


def _is_plain(parameter: Tensor) -> bool:
    dense = type(parameter) in (nn.Parameter, Tensor) and parameter.layout == torch.strided
    numbers = dense and parameter.is_floating_point() and parameter.itemsize > 1
    return numbers and parameter.numel() > 0 and parameter.is_contiguous()
