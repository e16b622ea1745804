"""Code that writes tensors where no dispatch mode sees it: Triton's kernels, extensions, NumPy."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradaudit.diagnose.isolation.by_thread import for_this_thread
from gradaudit.diagnose.origins.origin import Taint
from gradaudit.diagnose.replay.tracer import Position
from gradaudit.tensors import nested
from gradaudit.torch_internals.tensors import reserve_storage_key, storage_key

_WATCHED_BYTES = 256 << 20


@dataclass(slots=True)
class Kernel:
    """A call that is under way. A value that appears in it unseen comes from what it was given,
    if any of that was not finite, and else from the call itself."""

    name: str
    position: Position
    given: Taint = field(default_factory=dict)
    # Torch's own Functions hold ordinary code, as a checkpoint does. Only their results count.
    only_results: bool = False


class Uninitialised:
    """New memory that happens to hold NaN. It is no origin once a kernel has filled it."""

    def __init__(self) -> None:
        self._contents: dict[int, tuple[object, Tensor | None]] = {}
        self._bytes = 0

    def note(self, tensor: Tensor) -> None:
        """What it holds after its allocation, or after a write that was seen."""
        self.forget(tensor)
        self._bytes += (size := tensor.untyped_storage().nbytes())
        copy = _bytes_of(tensor).clone() if self._bytes <= _WATCHED_BYTES else None
        self._bytes -= size * (copy is None)
        self._contents[storage_key(tensor)] = reserve_storage_key(tensor), copy

    def forget(self, tensor: Tensor) -> None:
        _, copy = self._contents.pop(storage_key(tensor), (None, None))
        self._bytes -= 0 if copy is None else len(copy)

    def __contains__(self, tensor: Tensor) -> bool:
        return bool(self._contents) and storage_key(tensor) in self._contents

    def is_untouched(self, tensor: Tensor) -> bool:
        """False too for one that was too large to copy, which then gets no blame."""
        _, copy = self._contents[storage_key(tensor)]
        return copy is not None and torch.equal(copy, _bytes_of(tensor))


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


@contextmanager
def triton_launches(
    around: Callable[[str, list[Tensor]], AbstractContextManager[None]],
) -> Iterator[None]:
    """Give the name and the tensors of each `kernel[grid](...)` of this thread to `around`."""
    kernels = getattr(sys.modules.get("triton.runtime.jit"), "KernelInterface", None)
    if kernels is None:
        yield
        return
    usual = kernels.__getitem__

    def launcher(kernel: Any, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, **kwargs: Any) -> Any:
            with around(_name_of(kernel), nested.find((args, kwargs))):
                return usual(kernel, grid)(*args, **kwargs)

        return launch

    with for_this_thread(kernels, "__getitem__", launcher):
        yield


def _name_of(kernel: Any) -> str:
    """An autotuner wraps the kernel, which wraps its function."""
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    return str(getattr(kernel, "__name__", "a Triton kernel"))
