"""The plain attributes of a model's own modules, which a replay must start from too."""

from typing import Any, NamedTuple

from torch import Tensor, nn

_COPIED_ELEMENTS = 1 << 12
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}


class Attribute(NamedTuple):
    module: nn.Module
    name: str
    value: Any


class Attributes:
    """Numbers and small tensors are read before a call, since a forward carries state in them.

    Flags are read after it. They select what the forward does, and the loop sets them.
    """

    def __init__(self, root: nn.Module) -> None:
        # Torch's own layers keep their state in buffers.
        self._modules = [m for m in root.modules() if not type(m).__module__.startswith("torch.")]
        self._size = 0
        self._numbers: list[tuple[nn.Module, str]] = []
        self._flags: list[tuple[nn.Module, str]] = []

    def numbers(self) -> list[Attribute]:
        if (size := sum(map(len, map(vars, self._modules)))) != self._size:
            self._size = size
            self._numbers, self._flags = self._named(int, float, Tensor), self._named(bool, str)
        found = []
        for module, name in self._numbers:
            value = vars(module).get(name)
            if type(value) is Tensor and value.numel() <= _COPIED_ELEMENTS:
                found.append(Attribute(module, name, value.detach().clone()))
            elif type(value) in (int, float):
                found.append(Attribute(module, name, value))
        return found

    def flags(self) -> list[Attribute]:
        return [Attribute(module, name, vars(module).get(name)) for module, name in self._flags]

    def _named(self, *types: type) -> list[tuple[nn.Module, str]]:
        return [
            (module, name)
            for module in self._modules
            for name, value in vars(module).items()
            if type(value) in types and name not in _OF_EVERY_MODULE
        ]
