"""Bringing a step's numbers to the host, in one copy that nobody waits for."""

import itertools
import operator
import struct
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from gradaudit.tensors.values import host_bytes

# The types of device whose tensors can be read at no cost, and those that have events.
HOSTS = frozenset({"cpu"})
ASYNCHRONOUS = frozenset({"cuda", "xpu"})
_DTYPE = operator.attrgetter("dtype")


class Event(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


def is_on_a_device(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type in ASYNCHRONOUS


def start_copy(tensor: Tensor) -> tuple[Tensor, Event | None]:
    """Return its copy on the host, which holds nothing until the event has happened."""
    if tensor.device.type not in ASYNCHRONOUS:
        return tensor.cpu(), None
    on_host = tensor.to("cpu", non_blocking=True)
    return on_host, torch.accelerator.current_stream(tensor.device).record_event()


def gather(scalars: Sequence[Tensor], device: torch.device) -> Tensor:
    """Join them in one vector. Where their dtypes differ, `stack` launches a kernel for each."""
    widest = torch.float32 if device.type == "mps" else torch.float64
    if not scalars:
        return torch.zeros(1, dtype=widest, device=device)
    runs = []
    try:
        for _, run in itertools.groupby(scalars, _DTYPE):
            runs.append(torch.stack(list(run)).to(device, widest))
    except RuntimeError:  # The model spans devices.
        return torch.stack([each.to(device, widest) for each in scalars])
    return torch.cat(runs) if runs[1:] else runs[0]


class Transfer:
    """`scalars` become numbers. `pieces`, which are flat tensors or bytes, become bytes."""

    event: Event | None = None

    def __init__(self, scalars: Sequence[Tensor], pieces: Sequence[Any], device: torch.device):
        self._pieces = pieces
        if device.type in HOSTS:
            self._numbers = list(map(Tensor.item, scalars))
            self._packed = None
            return
        numbers, self._count = gather(scalars, device), len(scalars)
        self._layout = f"{len(numbers)}{'d' if numbers.itemsize == 8 else 'f'}"
        # One that is on the host already would wait for the device on its way there.
        parts = [numbers.view(torch.uint8)]
        for each in pieces:
            if isinstance(each, Tensor) and each.device.type not in HOSTS:
                parts.append(each.to(device).view(torch.uint8))
        self._packed, self.event = start_copy(torch.cat(parts) if parts[1:] else numbers)
        self._pieces = list(map(_size_or_bytes, pieces))

    def has_arrived(self) -> bool:
        return self.event is None or self.event.query()

    def read(self) -> tuple[Sequence[Any], list[bytes]]:
        """Waits until they have arrived."""
        pieces = list(self._pieces)
        if self._packed is None:
            for at, each in enumerate(pieces):
                pieces[at] = each if type(each) is bytes else host_bytes(each)
            return self._numbers, pieces
        if self.event is not None:
            self.event.synchronize()
        data, end = host_bytes(self._packed), struct.calcsize(self._layout)
        for at, each in enumerate(pieces):
            pieces[at] = each if type(each) is bytes else data[end : (end := end + each)]
        return struct.unpack_from(self._layout, data)[: self._count], pieces


def _size_or_bytes(piece: Tensor | bytes) -> int | bytes:
    if isinstance(piece, bytes):
        return piece
    return host_bytes(piece) if piece.device.type in HOSTS else piece.nbytes


def peak_memory(device: torch.device) -> int:
    return int(torch.get_device_module(device).max_memory_allocated(device))
