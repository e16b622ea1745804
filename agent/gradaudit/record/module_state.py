"""What a module carries from one call to the next, apart from its parameters."""

import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from torch import nn

from gradaudit.record.buffers import Buffers, SavedTensor, TensorCopy
from gradaudit.record.scalars import Attribute, ScalarCopy, Scalars, Variable


class SavedState(Protocol):
    def buffers(self) -> Iterable[SavedTensor]: ...
    def attributes(self) -> Iterable[Attribute]: ...
    def variables(self) -> Iterable[Variable]: ...


class StateCopy(NamedTuple):
    of_buffers: TensorCopy | None
    of_scalars: ScalarCopy | None

    def buffers(self) -> Iterable[SavedTensor]:
        return self.of_buffers.saved() if self.of_buffers else ()

    def attributes(self) -> Iterable[Attribute]:
        return self.of_scalars.attributes() if self.of_scalars else ()

    def variables(self) -> Iterable[Variable]:
        return self.of_scalars.variables() if self.of_scalars else ()


class ListedState(NamedTuple):
    """A state as a capsule has it."""

    listed_buffers: Sequence[SavedTensor]
    listed_attributes: Sequence[Attribute]

    def buffers(self) -> Iterable[SavedTensor]:
        return self.listed_buffers

    def attributes(self) -> Iterable[Attribute]:
        return self.listed_attributes

    def variables(self) -> Iterable[Variable]:
        return ()


class _Layout(NamedTuple):
    # Its callback drops the layout, which holds the module's buffers.
    root: "weakref.ref[nn.Module]"
    buffers: Buffers
    scalars: Scalars | None


class ModuleStates:
    """Where a module's state lies is worked out at its first call, and kept."""

    def __init__(self) -> None:
        self._layouts: dict[int, _Layout] = {}

    def buffers(self, module: nn.Module) -> Buffers:
        return (self._layouts.get(id(module)) or self._lay_out(module)).buffers

    def copy(self, module: nn.Module) -> StateCopy:
        _, buffers, scalars = self._layouts.get(id(module)) or self._lay_out(module)
        try:
            copies = buffers.copy(), scalars and scalars.copy()
        except TypeError:  # The script has replaced one of its layers.
            _, buffers, scalars = self._lay_out(module)
            copies = buffers.copy(), scalars and scalars.copy()
        return tuple.__new__(StateCopy, copies)

    def clear(self) -> None:
        self._layouts.clear()

    def _lay_out(self, root: nn.Module) -> _Layout:
        layouts, key, modules = self._layouts, id(root), list(root.modules())
        # Torch's own layers keep their state in buffers.
        own = [each for each in modules if not _is_torchs_own(type(each))]
        reference = weakref.ref(root, lambda _: layouts.pop(key, None))
        layouts[key] = _Layout(reference, Buffers(modules), Scalars(own) if own else None)
        return layouts[key]


def _is_torchs_own(kind: type) -> bool:
    """`fully_shard` gives the user's module a class of torch's, derived from the user's."""
    return all(each.__module__.partition(".")[0] in ("torch", "builtins") for each in kind.__mro__)
