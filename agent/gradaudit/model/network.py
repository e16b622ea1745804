"""The modules and tensors of one model, by the names that the user knows them by."""

import itertools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from gradaudit.torch_internals.compiler import compiled_inside
from gradaudit.torch_internals.modules import plain_name

_GRADIENT = operator.attrgetter("grad")
_GET = weakref.ref.__call__
_NONE = itertools.repeat(None)


class Network:
    """It holds its modules weakly: a model that the script drops must be freed."""

    def __init__(
        self, roots: Sequence[nn.Module], parameters: Iterable[Tensor], path: str = ""
    ) -> None:
        """`parameters` are the audited ones. Those that no root holds get a number for a name.

        `path` is that of the one root, where it is only a part of what the user calls the model.
        """
        self._roots = [weakref.ref(root) for root in roots]
        self.root_ids = list(map(id, roots))
        self.path = path
        self._prefixes = [f"{path}."] if path else _prefixes(roots)
        wanted = {id(each): each for each in parameters}
        self.names: dict[int, str] = {}
        self.parameters = {
            name: wanted.pop(id(each))
            for name, each in self.named_tensors().items()
            if id(each) in wanted
        }
        self.parameters |= {f"parameter {n}": each for n, each in enumerate(wanted.values())}
        self.names = {id(each): name for name, each in self.parameters.items()}
        # TorchScript keeps its parameters where a replay cannot put earlier values in their place.
        self.has_torchscript = any(isinstance(each, ScriptModule) for each in self.modules())
        # Gradients are added up there, and not in `.grad`.
        self.has_main_grad = False
        self.gradient_of: Callable[[Tensor], Any] = _GRADIENT
        self.class_name = "+".join(map(_class_name, roots[:4])) or "tensors"

    def rename(self, parameter: Tensor, name: str) -> None:
        if id(parameter) in self.names:
            self.names[id(parameter)] = name
            self.parameters = {self.names[id(each)]: each for each in self.parameters.values()}

    @property
    def roots(self) -> list[nn.Module]:
        roots: list[Any] = list(map(_GET, self._roots))
        return list(itertools.compress(roots, map(operator.is_not, roots, _NONE)))

    def modules(self) -> Iterator[nn.Module]:
        return (module for root in self.roots for module in root.modules())

    def module_paths(self) -> dict[int, str]:
        """By the id of each module, its path within its own root."""
        named = (each for root in self.roots for each in root.named_modules(prefix=self.path))
        return {id(module): plain_name(path) for path, module in named}

    def named_tensors(self) -> dict[str, Tensor]:
        """Every parameter and buffer of the roots, audited or not."""
        found: dict[str, Tensor] = {}
        for reference, prefix in zip(self._roots, self._prefixes, strict=True):
            if (root := reference()) is not None:
                for name, tensor in (*root.named_parameters(), *root.named_buffers()):
                    found[self.names.get(id(tensor)) or prefix + plain_name(name)] = tensor
        return found

    def gradients(self) -> list[Tensor]:
        gradients = list(map(self.gradient_of, self.parameters.values()))
        return list(itertools.compress(gradients, map(operator.is_not, gradients, _NONE)))

    def has_just(self, gradients: Sequence[Tensor]) -> bool:
        """Whether these are its gradients, in their order, and their norms cannot overflow."""
        own = self.gradients()
        same = len(own) == len(gradients) and all(map(operator.is_, own, gradients))
        return same and bool(own) and type(own[0]) is Tensor and own[0].dtype != torch.half


def trainable(root: nn.Module, ignored: Iterable[str] = ()) -> list[Tensor]:
    left_out = set(ignored)
    named = root.named_parameters()
    return [each for name, each in named if each.requires_grad and name not in left_out]


def _class_name(root: nn.Module) -> str:
    inner = compiled_inside(root)
    return type(root if inner is None else inner).__name__


def _prefixes(roots: Sequence[nn.Module]) -> list[str]:
    """Where two roots both have a `weight`, their classes tell them apart: `Linear[1].weight`."""
    if len(roots) < 2:
        return [""] * len(roots)
    names = [
        {name for name, _ in (*root.named_parameters(), *root.named_buffers())} for root in roots
    ]
    if len(set().union(*names)) == sum(map(len, names)):
        return [""] * len(roots)
    classes = [_class_name(root) for root in roots]
    counts = Counter(classes)
    return [
        f"{name}[{classes[:index].count(name)}]." if counts[name] > 1 else f"{name}."
        for index, name in enumerate(classes)
    ]
