"""The state of every global random generator that a model may draw from."""

import ctypes
import functools
import random
import struct
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Asking Python or NumPy for their 624 words and a position is as slow as a small layer.
_MERSENNE_BYTES = 625 * 4


class RandomState(NamedTuple):
    cpu: Tensor
    # Of the first accelerator that holds a parameter.
    device: Tensor | None
    # These two may be the generator's memory, until `decoded`.
    python: Any
    numpy: Any
    # Where there are several: that of each, with its index.
    more_devices: Sequence[tuple[int, Tensor]] = ()

    def decoded(self) -> "RandomState":
        python, numpy = self.python, self.numpy
        if isinstance(python, bytes):
            python = _python_state(python)
        if isinstance(numpy, bytes):
            key = sys.modules["numpy"].frombuffer(numpy, "uint32", 624).copy()
            words = {"key": key, "pos": struct.unpack_from("i", numpy, 624 * 4)[0]}
            numpy = {"bit_generator": "MT19937", "state": words, "has_gauss": 0, "gauss": 0.0}
        return self._replace(python=python, numpy=numpy)

    def restore_devices(self, device: torch.device) -> None:
        """`device` is the first accelerator."""
        if self.device is not None and device.type != "cpu":
            accelerator = torch.get_device_module(device)
            accelerator.set_rng_state(self.device, device)
            for index, state in self.more_devices:
                if index < accelerator.device_count():
                    accelerator.set_rng_state(state, index)


class Generators:
    """Captures the state of the host's generators, and of those of some accelerators."""

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self.devices = [each for each in dict.fromkeys(devices) if each.type not in ("cpu", "meta")]
        self._of_devices = list(map(_state_getter, self.devices))
        self._python = vars(random)["_inst"]
        memory = _memory_at(id(self._python) + object.__basicsize__)
        as_expected = _python_state(memory.raw)[1] == random.getstate()[1]
        self._python_memory = memory if as_expected else None
        self._numpy: tuple[object, Any] = (None, None)

    def capture(self) -> RandomState:
        """It leaves out the normal sample that NumPy may have cached."""
        memory, numpy, state = self._python_memory, sys.modules.get("numpy.random"), None
        python = memory.raw if memory and self._python.gauss_next is None else random.getstate()
        if numpy is not None:
            if (generator := numpy.get_bit_generator()) is not self._numpy[0]:
                plain = type(generator) is numpy.MT19937
                self._numpy = generator, plain and _memory_at(generator.ctypes.state_address)
            memory = self._numpy[1]
            state = memory.raw if memory else numpy.get_state(legacy=False)
        first, more = self._of_devices[0]() if self.devices else None, ()
        if len(self.devices) > 1:
            pairs = zip(self.devices, self._of_devices, strict=True)
            more = [(device.index, ask()) for device, ask in pairs]  # type: ignore[assignment]
        cpu = torch.default_generator.get_state()
        return tuple.__new__(RandomState, (cpu, first, python, state, more))


def _state_getter(device: torch.device) -> Callable[[], Tensor]:
    accelerator = torch.get_device_module(device)
    generators = getattr(accelerator, "default_generators", ())
    if device.index is not None and device.index < len(generators):
        return generators[device.index].get_state  # type: ignore[no-any-return]
    return functools.partial(accelerator.get_rng_state, device)


def _memory_at(address: int) -> "ctypes.Array[ctypes.c_char]":
    return (ctypes.c_char * _MERSENNE_BYTES).from_address(address)


def _python_state(memory: bytes) -> tuple[int, tuple[int, ...], None]:
    position, *words = struct.unpack("i624I", memory)
    return random.Random.VERSION, (*words, position), None
