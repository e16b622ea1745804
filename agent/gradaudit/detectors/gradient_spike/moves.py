"""How far the latest updates have moved a few of the weights. It is read only after a spike."""

import math
from collections import deque

import torch
from torch import Tensor, nn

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
        self._views: list[Tensor] = []
        self._samples: deque[Tensor] = deque(maxlen=_KEPT)

    def note(self) -> None:
        """Right after an update, so that a later write of the script's is not taken for it."""
        addresses = list(map(Tensor.data_ptr, self._parameters))
        if addresses != self._addresses:  # The script has rebound `.data`, or moved the model.
            self._addresses = addresses
            self._views = [p.data.view(-1)[:_VALUES] for p in self._parameters if _is_plain(p)]
            self._views = [each for each in self._views if each.device == self._views[0].device]
        if self._views:
            self._samples.append(torch.cat(self._views))

    def latest(self) -> float:
        """The latest move, as a multiple of the largest of those before it. 0 if unknown."""
        if len(self._samples) < _FEWEST or len({each.shape for each in self._samples}) > 1:
            return 0.0
        samples = torch.stack([each.cpu().double() for each in self._samples])
        *usual, move = samples.diff(dim=0).norm(dim=1).tolist()
        return float(move / max(usual)) if max(usual) > 0 else 0.0


def _is_plain(parameter: Tensor) -> bool:
    dense = type(parameter) in (nn.Parameter, Tensor) and parameter.layout == torch.strided
    numbers = dense and parameter.is_floating_point() and parameter.itemsize > 1
    return numbers and parameter.numel() > 0 and parameter.is_contiguous()
