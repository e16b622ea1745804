"""The state of every global random generator that a model may draw from."""

import ctypes
import functools
import random
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
            _set_state(device, self.device)
            for index, state in self.more_devices:
                if index < torch.get_device_module(device).device_count():
                    _set_state(torch.device(device.type, index), state)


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

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Inside it the accelerators draw from copies of their states."""
        with ExitStack() as stack:
            for device, get_state in zip(self.devices, self._of_devices, strict=True):
                if device.type == "cuda" and (generator := _generator_of(device)):
                    stack.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
                else:
                    stack.callback(_set_state, device, get_state())
                _set_state(device, get_state())
            yield


def _generator_of(device: torch.device) -> torch.Generator | None:
    generators = getattr(torch.get_device_module(device), "default_generators", ())
    known = device.index is not None and device.index < len(generators)
    return generators[device.index] if known else None


def _state_getter(device: torch.device) -> Callable[[], Tensor]:
    if generator := _generator_of(device):
        return generator.get_state
    return functools.partial(torch.get_device_module(device).get_rng_state, device)


def _set_state(device: torch.device, state: Tensor) -> None:
    """`set_state` would have cuDNN seed its dropout anew, and overwrite what a graph draws from."""
    if device.type == "cuda" and (generator := _generator_of(device)):
        generator.graphsafe_set_state(torch.Generator(device).set_state(state))
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def _memory_at(address: int) -> "ctypes.Array[ctypes.c_char]":
    return (ctypes.c_char * _MERSENNE_BYTES).from_address(address)


def _python_state(memory: bytes) -> tuple[int, tuple[int, ...], None]:
    position, *words = struct.unpack("i624I", memory)
    return random.Random.VERSION, (*words, position), None
