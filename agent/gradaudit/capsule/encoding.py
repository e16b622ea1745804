"""Turning a model and a tape into plain data and tensors, which load without unpickling code."""

import collections
import dataclasses
import enum
import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import resolve_name

from gradaudit import sites
from gradaudit.torch_internals.compiler import compiled_inside
from gradaudit.torch_internals.fsdp import class_before_sharding
from gradaudit.watch.tape import ExternalTensor, Slot

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_SEQUENCES: dict[type, str] = {
    list: "list",
    tuple: "tuple",
    set: "set",
    frozenset: "set",
    torch.Size: "size",
}
_MAX_OBJECTS = 100_000
_MAX_DEPTH = 100
# A model refers to these, and its forward has no need of them.
_LEFT_OUT = ("torch.distributed", "torch.optim", "torch.utils.data", "torch._dynamo", "accelerate")
STANDARD_NAMES = ("argparse.Namespace", "types.SimpleNamespace", "math.", "_operator.")


def is_allowed(module: str, name: str) -> bool:
    standard = module.partition(".")[0] in sys.stdlib_module_names and module != "__main__"
    return not standard or f"{module}.{name}".startswith(STANDARD_NAMES)


class Encoder:
    """Every value becomes itself, or a list whose first item says what it was."""

    def __init__(self, whole_weights: Mapping[int, Tensor]) -> None:
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []
        self.slots: list[Any] = []
        self._whole_weights = whole_weights
        self._numbers: dict[int, tuple[int, object]] = {}

    @property
    def tensor_bytes(self) -> int:
        return sum(each.numel() * each.element_size() for each in self.tensors)

    def encode(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return ["complex", value.real, value.imag] if kind is complex else value
        if depth > _MAX_DEPTH:
            return _missing(value)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, Slot):
            return self._slot(value)
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return ["constant", str(value).removeprefix("torch.")]
        if isinstance(value, torch.device):
            return ["device", str(value)]
        if isinstance(value, torch.Generator):
            return ["generator", str(value.device), self._tensor(value.get_state())]
        if value is ...:
            return ["ellipsis"]
        if kind.__module__ == "numpy":
            return self._numpy(value)
        each = functools.partial(self.encode, depth=depth + 1)
        if kind is slice:
            return ["slice", each(value.start), each(value.stop), each(value.step)]
        if kind in _SEQUENCES:
            return [_SEQUENCES[kind], *map(each, value)]
        if kind in (dict, collections.OrderedDict, collections.defaultdict):
            return ["dict", *([each(key), each(item)] for key, item in value.items())]
        if isinstance(value, enum.Enum):
            return ["attribute", _reference(kind), value.name]
        if isinstance(value, tuple):
            return ["record", _reference(kind), *map(each, value)]
        if isinstance(value, functools.partial):
            return ["partial", each(value.func), each(value.args), each(value.keywords)]
        if inspect.ismethod(value):
            return ["attribute", each(value.__self__), value.__name__]
        if inspect.isroutine(value) or isinstance(value, type) or kind.__name__ == "method-wrapper":
            return _reference(value)
        return self._object(value, depth)

    def _numpy(self, value: Any) -> Any:
        try:
            if not hasattr(value, "__len__"):
                return self.encode(value.item())
            return ["array", self._tensor(torch.tensor(value))]
        except (TypeError, AttributeError):
            return _missing(value)

    def _tensor(self, tensor: Tensor) -> Any:
        if id(tensor) not in self._numbers:
            value = self._whole_weights.get(id(tensor), tensor).detach()
            if type(value) is not Tensor:
                return _missing(tensor)
            # A batch may be a slice of the whole dataset, all of which would be saved.
            if value.layout == torch.strided and value.untyped_storage().nbytes() > value.nbytes:
                value = value.clone()
            self._numbers[id(tensor)] = (len(self.tensors), tensor)
            self.tensors.append(value)
        trained = tensor.requires_grad and tensor.is_leaf
        kind = "parameter" if isinstance(tensor, nn.Parameter) or trained else "tensor"
        return [kind, self._numbers[id(tensor)][0], tensor.requires_grad]

    def _slot(self, slot: Slot) -> Any:
        if id(slot) not in self._numbers:
            self._numbers[id(slot)] = (len(self.slots), slot)
            self.slots.append(
                [
                    self._tensor(slot.value),
                    slot.name,
                    slot.requires_grad,
                    slot.node_name,
                    slot.source and slot.source.number,
                ]
                if isinstance(slot, ExternalTensor)
                else None
            )
        return ["slot", self._numbers[id(slot)][0]]

    def _object(self, value: Any, depth: int) -> Any:
        if isinstance(value, nn.Module):
            inner = compiled_inside(value)
            if isinstance(value, nn.parallel.DistributedDataParallel):
                inner = value.module
            if inner is not None:
                return self.encode(inner, depth)
        if id(value) not in self._numbers:
            kind = class_before_sharding(value)
            reference, state = _reference(kind), _state_of(value)
            unwanted = kind.__module__.startswith(_LEFT_OUT) or kind.__name__ == "Trainer"
            unwanted &= not isinstance(value, nn.Module)
            full = len(self.objects) >= _MAX_OBJECTS
            if unwanted or full or state is None or reference[0] == "missing":
                return _missing(value)
            self._numbers[id(value)] = (number := len(self.objects), value)
            self.objects.append(None)
            items = dict(value) if isinstance(value, dict) else {}
            self.objects[number] = [reference, *(self.encode(x, depth + 1) for x in (state, items))]
        return ["object", self._numbers[id(value)][0]]


def _state_of(value: Any) -> dict[str, Any] | None:
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    state = getattr(value, "__dict__", None)
    if not isinstance(state, dict) or inspect.ismodule(value):
        return None
    return {name: item for name, item in state.items() if not name.startswith("__composable")}


def _reference(value: Any) -> Any:
    """A function or class by name, so that a replay runs what the name means by then."""
    if not isinstance(value, type) and (name := resolve_name(value)):
        return ["torch", name]
    value = inspect.unwrap(value) if inspect.isfunction(value) else value
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "<")
    if module is None or not is_allowed(module, name):
        return _missing(value)
    if "<lambda>" in name or ("<" in name and not isinstance(value, type)):
        return _missing(value)
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return ["name", module, name, file if file and sites.owner_of(file) == "user" else ""]


def _missing(value: Any) -> Any:
    return ["missing", getattr(value, "__qualname__", type(value).__name__)]
