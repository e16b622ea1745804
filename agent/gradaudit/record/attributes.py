"""The plain attributes of a model's own modules, which a replay must start from too."""

import operator
from itertools import compress, count
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradaudit.record.variables import SCALARS
from gradaudit.torch_internals.tensors import is_freed

COPIED_ELEMENTS = 1 << 12
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}


class Attribute(NamedTuple):
    module: nn.Module
    name: str
    value: Any


class Attributes:
    """Numbers, flags and small tensors are read before a call: a forward carries state in them."""

    def __init__(self, root: nn.Module) -> None:
        # Torch's own layers keep their state in buffers.
        self.modules = [each for each in root.modules() if not _is_torchs_own(type(each))]
        self._size = 0
        # Numbers and flags as they were at the latest call, and the same as three columns.
        self._scalars: list[Attribute] = []
        self._owners: list[nn.Module] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        # Tensors, and whatever has been a number only for a while.
        self._others: list[tuple[nn.Module, str]] = []

    def copy(self) -> list[Attribute]:
        """A large model has thousands, so no Python code runs for those that have not changed."""
        if (size := sum(map(len, map(vars, self.modules)))) != self._size:
            self._size = size
            self._find()
        values = list(map(dict.get, map(vars, self._owners), self._names))
        for at in compress(count(), map(operator.is_not, values, self._values)):
            if type(values[at]) not in SCALARS:
                self._size = 0  # It has become a tensor, say.
                return self.copy()
            self._scalars[at] = self._scalars[at]._replace(value=values[at])
        self._values = values
        found = self._scalars.copy()
        for module, name in self._others:
            value = vars(module).get(name, ...)
            if type(value) in SCALARS:
                found.append(Attribute(module, name, value))
            elif type(value) is Tensor and value.numel() <= COPIED_ELEMENTS and not is_freed(value):
                found.append(Attribute(module, name, value.detach().clone()))
        return found

    def _find(self) -> None:
        scalars = set(zip(map(id, self._owners), self._names, strict=True))
        others = {(id(module), name) for module, name in self._others}
        self._scalars = []
        for module in self.modules:
            for name, value in vars(module).items():
                if name in _OF_EVERY_MODULE or (key := (id(module), name)) in others:
                    continue
                if type(value) in SCALARS:
                    self._scalars.append(Attribute(module, name, value))
                elif type(value) is Tensor or key in scalars:
                    self._others.append((module, name))
        self._owners = [each.module for each in self._scalars]
        self._names = [each.name for each in self._scalars]
        self._values = [each.value for each in self._scalars]


def _is_torchs_own(kind: type) -> bool:
    """`fully_shard` gives the user's module a class of torch's, derived from the user's."""
    return all(each.__module__.partition(".")[0] in ("torch", "builtins") for each in kind.__mro__)
