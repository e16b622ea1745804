"""Copying the same tensors in every step, at next to no cost for each of them."""

import ctypes
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradaudit.measure import transfer

_KIND = operator.attrgetter("dtype", "device")


class FlatCopies:
    """Its owner must make a new one once a tensor's memory has moved."""

    def __init__(self, views: Sequence[Tensor]) -> None:
        """The views are flat, contiguous and not empty. Neighbours of one dtype share a copy."""
        self.runs = [list(run) for _, run in itertools.groupby(views, _KIND)]
        # On the host, joining the memory itself takes a tenth of the time that `cat` does.
        on_host = all(each.device.type in transfer.HOSTS for each in views)
        self._memory = [list(map(_memory_of, run)) for run in self.runs] if on_host else []

    def copy(self) -> list[Any]:
        """One for each run: its bytes on the host, and a tensor on an accelerator."""
        return list(map(b"".join, self._memory) if self._memory else map(torch.cat, self.runs))

    def split(self, copy: list[Any]) -> Iterator[Tensor]:
        """What each view held."""
        for flat, run in zip(copy, self.runs, strict=True):
            if isinstance(flat, bytes):
                flat = torch.frombuffer(bytearray(flat), dtype=run[0].dtype)
            yield from flat.split([len(view) for view in run])


def _memory_of(view: Tensor) -> "ctypes.Array[ctypes.c_char]":
    return (ctypes.c_char * view.nbytes).from_address(view.data_ptr())
