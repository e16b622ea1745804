"""The operands of recent operations, kept as they were, within a bound on memory."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.torch_internals.tensors import (
    base_of,
    has_history,
    is_freed,
    key_of_storage,
    owns_its_memory,
    storage_key,
    version_of,
)

# A larger tensor is not kept alive, and one that cannot be kept as it is is not copied.
_HELD_BYTES = 16 << 20
_COPIED_BYTES = 4 << 20

Layout = tuple[Sequence[int], Sequence[int], int]


class Slot:
    """Stands for a tensor among the arguments or results of an entry."""

    tensor: "weakref.ref[Tensor] | None" = None
    # A model's gradient could flow back from it, or could before a `detach`.
    from_model = False
    # The tensor's version when the log last saw it, where a write could go unseen.
    last_version: int | None = None


class Memory:
    """One storage, from one intercepted write to the next."""

    key = whole_size = 0
    held = overwritten = False
    # What it adds to the memory of the process.
    size = 0
    # The number of the latest entry that read it.
    last_used = 0
    copy: Any = None


class Value(Slot):
    """An operand. One that is not held is known by its place in a tensor that the script has."""

    _held: Tensor | None = None

    def __init__(self, tensor: Tensor, memory: Memory) -> None:
        self.memory = memory
        # It has a gradient's history, so it is neither data nor a constant.
        self.computed = tensor.requires_grad and has_history(tensor)
        self.version = version_of(tensor)
        if memory.held:
            self._held = tensor.detach() if tensor.requires_grad else tensor
            return
        base = base_of(tensor)
        self._layout, self._kind = _layout_of(tensor), tensor.new_empty(0)
        self.tensor = weakref.ref(tensor if base is None or base.dtype != tensor.dtype else base)

    def as_it_is(self) -> Tensor | None:
        if self._held is None and self.memory.copy is not None:
            return self._in_copy(self._kind, self._layout)
        tensor = self.tensor() if self.tensor else self._held
        if tensor is None or is_freed(tensor) or storage_key(tensor) != self.memory.key:
            return None
        return tensor.detach().as_strided(*self._layout) if self.tensor else tensor

    def as_it_was(self) -> Tensor | None:
        """None if it has been freed, or overwritten with no copy made."""
        tensor = self.as_it_is()
        if tensor is not None and self.memory.copy is not None:
            return self._in_copy(tensor, _layout_of(tensor))
        if tensor is None or self.memory.overwritten or version_of(tensor) != self.version:
            return None
        return tensor.detach()

    def within(self, again: Tensor) -> Tensor | None:
        """The same view of a result that has been computed again, if that has the same size."""
        now = self.as_it_is()
        layout = self._layout if not self.memory.held else now is not None and _layout_of(now)
        fits = again.untyped_storage().nbytes() == self.memory.whole_size
        return again.as_strided(*layout) if layout and fits else None

    def _in_copy(self, like: Tensor, layout: Layout) -> Tensor:
        return like.new_empty(0).set_(self.memory.copy).as_strided(*layout)


def _layout_of(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


def weakly(tensor: Tensor) -> Value:
    memory = Memory()
    memory.key = storage_key(tensor)
    return Value(tensor, memory)


class HeldValues:
    """It never holds memory that torch does not own alone.

    A tensor in shared memory owns a file descriptor, and one from NumPy or a buffer keeps its
    owner from closing that.
    """

    def __init__(self, is_audited: Callable[[Tensor], bool]) -> None:
        """An audited parameter lives on anyway, so holding it costs nothing."""
        self.size = 0
        self._is_audited = is_audited
        self._current: dict[int, Memory] = {}

    def hold(self, tensor: Tensor, entry: int, *, worth_a_copy: bool = True) -> Value:
        storage = tensor.untyped_storage()
        key = key_of_storage(storage)
        if (memory := self._current.get(key)) is None:
            memory = Memory()
            memory.key, memory.whole_size = key, (size := storage.nbytes())
            if tensor.requires_grad and self._is_audited(tensor):
                memory.held = True
            elif owns_its_memory(tensor):
                memory.held = size <= _HELD_BYTES
                memory.size = size * memory.held
            elif worth_a_copy and size <= _COPIED_BYTES:
                memory.copy, memory.size = storage.clone(), size
            if memory.copy is None:  # NumPy's writes go unseen, so a copy serves one entry.
                self._current[key] = memory
            self.size += memory.size
        memory.last_used = entry
        return Value(tensor, memory)

    def before_write(self, tensor: Tensor) -> int:
        """Copy what it holds, if an entry has read that. Return how many bytes it took."""
        if (memory := self._current.pop(storage_key(tensor), None)) is None:
            return 0
        memory.overwritten, storage = True, tensor.untyped_storage()
        if storage.nbytes() > _COPIED_BYTES:
            return 0
        memory.copy = storage.clone()
        memory.size += storage.nbytes()
        self.size += storage.nbytes()
        return storage.nbytes()

    def release(self, values: Iterable[Value], entry: int) -> None:
        """The entry that read them is dropped."""
        for value in values:
            if (memory := value.memory).last_used == entry:
                self.size -= memory.size
                memory.size, memory.last_used = 0, -1
                if self._current.get(memory.key) is memory:
                    del self._current[memory.key]


def is_plain(tensor: Tensor) -> bool:
    ordinary = type(tensor) is Tensor or type(tensor) is nn.Parameter
    return ordinary and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
