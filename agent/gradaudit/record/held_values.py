"""The operands of recent operations, kept as they were, within a bound on memory."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.torch_internals.tensors import (
    has_history,
    is_freed,
    key_of_storage,
    storage_key,
    version_of,
)

# A larger tensor is not kept alive, and a tensor that is about to be overwritten is not copied.
_HELD_BYTES = 16 << 20
_COPIED_BYTES = 4 << 20


@dataclass(eq=False, slots=True)
class Memory:
    """One storage, from one heard write to the next."""

    key: int
    whole_size: int
    held: bool
    # What it adds to the memory of the process.
    size: int
    # The number of the latest operation that read it.
    last_used: int = 0
    overwritten: bool = False
    copy: Any = None


class Value:
    """An operand. One that is too large to hold is known by its place in its storage."""

    __slots__ = ("_layout", "_tensor", "computed", "memory", "version")

    def __init__(self, tensor: Tensor, memory: Memory) -> None:
        self.memory = memory
        # It has a gradient's history, so it is neither data nor a constant.
        self.computed = has_history(tensor)
        self.version = version_of(tensor)
        self._tensor: Tensor | Callable[[], Tensor | None]
        if memory.held:
            self._tensor = tensor.detach() if tensor.requires_grad else tensor
            return
        self._layout = _layout_of(tensor)
        # A weak reference to a parameter would keep `to` from swapping it.
        self._tensor = (lambda: None) if isinstance(tensor, nn.Parameter) else weakref.ref(tensor)

    def as_it_is(self) -> Tensor | None:
        tensor = self._tensor if isinstance(self._tensor, Tensor) else self._tensor()
        if tensor is None or is_freed(tensor):
            return None
        return tensor if storage_key(tensor) == self.memory.key else None

    def as_it_was(self) -> Tensor | None:
        """None if it has been freed, or overwritten with no copy made."""
        tensor = self.as_it_is()
        if tensor is not None and self.memory.copy is not None:
            return tensor.new_empty(0).set_(self.memory.copy).as_strided(*_layout_of(tensor))
        if tensor is None or self.memory.overwritten or version_of(tensor) != self.version:
            return None
        return tensor.detach()

    def within(self, again: Tensor) -> Tensor | None:
        """The same view of a result that has been computed again, if that has the same size."""
        now = self.as_it_is()
        layout = self._layout if not self.memory.held else now is not None and _layout_of(now)
        fits = again.untyped_storage().nbytes() == self.memory.whole_size
        return again.as_strided(*layout) if layout and fits else None


def _layout_of(tensor: Tensor) -> tuple[Sequence[int], Sequence[int], int]:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


class HeldValues:
    def __init__(self, is_audited: Callable[[Tensor], bool]) -> None:
        """An audited parameter lives on anyway, so holding it costs nothing."""
        self.size = 0
        self._is_audited = is_audited
        self._current: dict[int, Memory] = {}

    def hold(self, tensor: Tensor, operation: int) -> Value:
        storage = tensor.untyped_storage()
        key = key_of_storage(storage)
        if (memory := self._current.get(key)) is None:
            size = storage.nbytes()
            free = tensor.requires_grad and self._is_audited(tensor)
            held = free or size <= _HELD_BYTES
            memory = self._current[key] = Memory(key, size, held, size if held and not free else 0)
            self.size += memory.size
        memory.last_used = operation
        return Value(tensor, memory)

    def before_write(self, tensor: Tensor) -> int:
        """Return how many bytes were copied."""
        if (memory := self._current.pop(storage_key(tensor), None)) is None:
            return 0
        memory.overwritten, storage = True, tensor.untyped_storage()
        if storage.nbytes() > _COPIED_BYTES:
            return 0
        memory.copy = storage.clone()
        memory.size += storage.nbytes()
        self.size += storage.nbytes()
        return storage.nbytes()

    def release(self, value: Value, operation: int) -> None:
        """The operation that read it is forgotten."""
        memory = value.memory
        if memory.last_used == operation:
            self.size -= memory.size
            memory.size, memory.last_used = 0, -1
            if self._current.get(memory.key) is memory:
                del self._current[memory.key]


def is_plain(tensor: Tensor) -> bool:
    ordinary = type(tensor) is Tensor or type(tensor) is nn.Parameter
    return ordinary and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
