"""The plain attributes of a model's own modules, which a replay must start from too."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from gradaudit.torch_internals.tensors import is_freed
from gradaudit.watch.variables import SCALARS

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
        self._named: list[tuple[nn.Module, str]] = []

    def copy(self) -> list[Attribute]:
        if (size := sum(map(len, map(vars, self.modules)))) != self._size:
            self._size = size
            self._named = [
                (module, name)
                for module in self.modules
                for name, value in vars(module).items()
                if type(value) in (*SCALARS, Tensor) and name not in _OF_EVERY_MODULE
            ]
        found = []
        for module, name in self._named:
            value = vars(module).get(name, ...)
            if type(value) in SCALARS:
                found.append(Attribute(module, name, value))
            elif type(value) is Tensor and value.numel() <= COPIED_ELEMENTS and not is_freed(value):
                found.append(Attribute(module, name, value.detach().clone()))
        return found


def _is_torchs_own(kind: type) -> bool:
    """`fully_shard` gives the user's module a class of torch's, derived from the user's."""
    return all(each.__module__.partition(".")[0] in ("torch", "builtins") for each in kind.__mro__)
