"""The state of every global random generator that a model may draw from."""

import ctypes
import functools
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# 624 words and a position, in Python and in NumPy.
_MERSENNE_BYTES = 625 * 4


class _Generator:
    """Asking for its state is as slow as a small layer, so it is asked only if its bits differ."""

    def __init__(self) -> None:
        self._generator: object = None
        self._memory: Any = None
        self._bits = bytearray()
        self._state: Any = None

    def state(self, generator: Any, address: Callable[[Any], int], ask: Callable[[], Any]) -> Any:
        if generator is not self._generator:
            self._memory = (ctypes.c_char * _MERSENNE_BYTES).from_address(address(generator))
            self._generator, self._bits = generator, bytearray()
        if self._bits != self._memory:
            self._bits, self._state = bytearray(self._memory), ask()
        return self._state


_PYTHON, _NUMPY = _Generator(), _Generator()


def _python_state() -> Any:
    generator = vars(random)["_inst"]
    if generator.gauss_next is not None:
        return random.getstate()
    return _PYTHON.state(generator, lambda each: id(each) + object.__basicsize__, random.getstate)


def _numpy_state(numpy: Any) -> Any:
    generator = getattr(numpy, "get_bit_generator", lambda: None)()
    ask = functools.partial(numpy.get_state, legacy=False)
    if type(generator) is not numpy.MT19937:
        return ask()
    return _NUMPY.state(generator, lambda each: each.ctypes.state_address, ask)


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
            _python_state(),
            numpy and (_numpy_state(numpy) if quickly else numpy.get_state(legacy=False)),
        )

    def restore(self, device: torch.device) -> None:
        torch.set_rng_state(self.cpu)
        if self.device is not None and device.type != "cpu":
            torch.get_device_module(device).set_rng_state(self.device, device)
        random.setstate(self.python)
        if self.numpy is not None and (numpy := sys.modules.get("numpy.random")):
            numpy.set_state(self.numpy)
