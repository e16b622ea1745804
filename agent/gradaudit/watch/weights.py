"""Watching a model's weights: that they stay finite, and a fingerprint to compare with peers."""

import itertools
import math
import operator
import zlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from gradaudit import torch_internals
from gradaudit.values import extremes
from gradaudit.watch.reading import joint_norm

_SAMPLE_LENGTH = 8
# Larger tensors are scanned where they lie. Smaller ones are first packed together, since
# the cost of a call would exceed that of its work.
_SMALL = 1024


class Finiteness:
    """Scans weights after each update, so that a NaN is tied to the update that wrote it."""

    def __init__(self, parameters: Mapping[str, Tensor], device: torch.device) -> None:
        self._parameters = parameters
        self._device = device
        # Parameters that began with -inf, as the forbidden transitions of a CRF do.
        self._masks: set[int] = set()
        self._scans: dict[int, Tensor] = {}
        self._started = False

    def scan(self, parameters: Iterable[Tensor], key: int) -> None:
        """Leave the result on the device. A later scan with the same key replaces it."""
        large: list[Tensor] = []
        small: list[Tensor] = []
        for parameter in parameters:
            if id(parameter) not in self._masks:
                local = torch_internals.local_part(parameter)
                (small if local.ndim == 1 and local.numel() <= _SMALL else large).append(local)
        with torch.no_grad():
            if len({each.device for each in small}) == 1:
                small = [torch.cat(small)]
            self._scans[key] = joint_norm(large + small, self._device)

    def pending_scans(self) -> list[Tensor]:
        return list(self._scans.values())

    def take_scans(self) -> list[Tensor]:
        if not self._started and not self._scans:
            self.scan(self._parameters.values(), key=0)
        scans, self._scans = self.pending_scans(), {}
        return scans

    def note_finite(self) -> None:
        self._started = True

    def bad_names(self) -> list[str]:
        names = []
        for name, parameter in self._parameters.items():
            low, high = extremes(torch_internals.local_part(parameter))
            only_negative = low == -math.inf and high < math.inf
            if only_negative and not self._started:
                self._masks.add(id(parameter))
            mask = only_negative and id(parameter) in self._masks
            if not (math.isfinite(low) and math.isfinite(high)) and not mask:
                names.append(name)
        self._started = True
        return names


class Fingerprint:
    """A few exact values from each parameter. Sums would differ with hardware and threads."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        dense = {
            name: each
            for name, each in parameters.items()
            if type(each) is torch.nn.Parameter and each.layout == torch.strided and each.numel()
        }
        self.names = sorted(dense, key=lambda name: str(dense[name].dtype))
        self._parameters = [dense[name] for name in self.names]
        self._addresses: list[int] = []
        self._views: list[list[Tensor]] = []

    def sample(self) -> list[Tensor]:
        addresses = list(map(Tensor.data_ptr, self._parameters))
        if addresses != self._addresses:  # The script may have rebound `.data`.
            self._addresses = addresses
            kind = operator.attrgetter("dtype", "device")
            groups = itertools.groupby(map(_middle_of, self._parameters), kind)
            self._views = [list(group) for _, group in groups]
        return [torch.cat(views) for views in self._views]

    def digest(self, samples: bytes) -> int:
        return (zlib.crc32(samples) or 1) if samples else 0

    def parameter_digests(self, samples: bytes) -> bytes:
        sizes = (view.nbytes for views in self._views for view in views)
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return b"".join(zlib.crc32(samples[a:b]).to_bytes(4, "big")[:2] for a, b in bounds)


def _middle_of(parameter: Tensor) -> Tensor:
    """The start of the middle row: chosen by index, since ranks may differ in memory layout."""
    row = parameter.data.reshape(1) if parameter.ndim == 0 else parameter.data
    while row.ndim > 1:
        row = row[len(row) // 2]
    return row[:_SAMPLE_LENGTH]
