"""The state of every global random generator that a model may draw from."""

import ctypes
import random
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _NumpyState:
    """Asking NumPy takes as long as a small layer, so it is asked only if its bits differ."""

    # 624 words and a position.
    _MERSENNE_BYTES = 625 * 4

    def __init__(self) -> None:
        self._bits = b""
        self._state: Any = None

    def state(self, numpy: Any) -> Any:
        generator: Any = getattr(numpy, "get_bit_generator", lambda: None)()
        bits = b""
        if type(generator) is numpy.MT19937:
            bits = ctypes.string_at(generator.ctypes.state_address, self._MERSENNE_BYTES)
        if not bits or bits != self._bits:
            self._bits, self._state = bits, numpy.get_state(legacy=False)
        return self._state


_NUMPY = _NumpyState()


class RandomState(NamedTuple):
    cpu: Tensor
    device: Tensor | None
    python: Any
    numpy: Any

    @classmethod
    def capture(cls, device: torch.device, *, quickly: bool = False) -> "RandomState":
        """`quickly` may miss that NumPy has handed out a Gaussian that it had put by."""
        numpy = sys.modules.get("numpy.random")
        accelerator = None if device.type == "cpu" else torch.get_device_module(device)
        return cls(
            torch.get_rng_state(),
            accelerator.get_rng_state(device) if accelerator else None,
            random.getstate(),
            numpy and (_NUMPY.state(numpy) if quickly else numpy.get_state(legacy=False)),
        )

    def restore(self, device: torch.device) -> None:
        torch.set_rng_state(self.cpu)
        if self.device is not None and device.type != "cpu":
            torch.get_device_module(device).set_rng_state(self.device, device)
        random.setstate(self.python)
        if self.numpy is not None and (numpy := sys.modules.get("numpy.random")):
            numpy.set_state(self.numpy)
