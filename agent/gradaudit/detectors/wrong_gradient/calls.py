"""A call of a custom Function or operator, kept so that it can be made again on other values."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradaudit.record.random_state import Generators
from gradaudit.tensors import nested
from gradaudit.torch_internals.modes import autocast_now, with_function_modes


class KeptCall:
    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._function, self._args, self._kwargs = function, list(args), dict(kwargs)
        # The positions of the arguments that can have a gradient, and their values.
        self.places = [
            at for at, x in enumerate(args) if isinstance(x, Tensor) and x.is_floating_point()
        ]
        self.learns = [args[at].requires_grad for at in self.places]
        for at, each in enumerate(args):
            if isinstance(each, Tensor):
                self._args[at] = copy_of(each.detach(), each.dtype)
        self._generators = Generators(each.device for each in nested.find(args))
        self._random, self.autocast = self._generators.capture(), autocast_now()

    @property
    def inputs(self) -> list[Tensor]:
        return [self._args[at] for at in self.places]

    def of_inputs(self, produced: Sequence[Tensor | None]) -> list[Tensor | None]:
        """A node has one result for each tensor among the arguments."""
        tensors = [at for at, each in enumerate(self._args) if isinstance(each, Tensor)]
        by_place = dict(zip(tensors, produced, strict=False))
        return [None if (x := by_place.get(at)) is None else x.detach() for at in self.places]

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """It may write them."""
        with torch.no_grad():
            return self._run(inputs)

    def gradients(
        self, inputs: Sequence[Tensor], upstream: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        with torch.enable_grad():
            leaves = [each.detach().requires_grad_() for each in inputs]
            outputs = self._run([each.clone() for each in leaves])
        pairs = [(y, u) for y, u in zip(outputs, upstream, strict=True) if u is not None]
        roots, given = [y for y, _ in pairs], [copy_of(u, y.dtype) for y, u in pairs]
        return list(torch.autograd.grad(roots, leaves, given, allow_unused=True))

    def _run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        args = [
            each.clone() if isinstance(each, Tensor) and not each.is_floating_point() else each
            for each in self._args
        ]
        for at, each in zip(self.places, inputs, strict=True):
            args[at] = each
        as_it_was = all(args[at].dtype == self._args[at].dtype for at in self.places)
        as_it_was &= any(each.itemsize < 8 for each in inputs)
        with self._same_state(self.autocast if as_it_was else {}), with_function_modes():
            return nested.in_operation(self._function(*args, **self._kwargs))

    @contextlib.contextmanager
    def _same_state(self, autocast: dict[str, torch.dtype]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._generators.set_aside())
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.set_rng_state(self._random.cpu)
            for device in self._generators.devices[:1]:
                self._random.restore_devices(device)
            for kind in {"cpu", *(each.type for each in self._generators.devices)}:
                dtype = autocast.get(kind)
                stack.enter_context(torch.autocast(kind, dtype, dtype is not None, False))
            yield


def copy_of(tensor: Tensor, dtype: torch.dtype, *, overlapping: bool = True) -> Tensor:
    """With the same strides, since a kernel may wrongly assume others.

    Unless it may be `overlapping`, each value of an expanded tensor gets a place of its own.
    """
    if tensor.is_contiguous() or (0 in tensor.stride() and not overlapping):
        return tensor.to(dtype, copy=True)
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    memory = tensor.as_strided((span,), (1,)).to(dtype, copy=True)
    return memory.as_strided(tensor.shape, tensor.stride())
