"""Turning a model and its step into plain data and tensors, which load without unpickling code."""

import collections
import dataclasses
import enum
import functools
import inspect
import sys
from collections.abc import Mapping
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import resolve_name

from gradaudit import sites
from gradaudit.capsule.code.closures import place_of
from gradaudit.record.entries import ExternalTensor, Slot
from gradaudit.run_dir.masking import mask_setting
from gradaudit.torch_internals.compiler import compiled_inside
from gradaudit.torch_internals.fsdp import class_before_sharding
from gradaudit.torch_internals.tensors import has_history

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_SEQUENCES: dict[type, str] = {
    list: "list",
    tuple: "tuple",
    set: "set",
    frozenset: "set",
    torch.Size: "size",
}
_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
# What a `defaultdict` may make its values with, apart from the user's own functions.
DEFAULTS = {each.__name__: each for each in (list, dict, set, int, float)}
_MAX_OBJECTS = 100_000
_MAX_DEPTH = 100
# A model refers to these, and its forward has no need of them.
_LEFT_OUT = (
    "torch.distributed",
    "torch.optim",
    "torch.utils.data",
    "torch._dynamo",
    "accelerate",
    "gradaudit.",
)
# Mixed precision and device placement, which accelerate puts around a forward.
_AROUND_FORWARD = ("accelerate.utils.operations", "accelerate.hooks")
_MAX_CAPTURED_ELEMENTS = 1 << 22
_MAX_CAPTURED_ITEMS = 1024
_OF_EVERY_CLASS = ("__dict__", "__weakref__", "__doc__", "__annotations__", "__slots__")
_OF_A_TRAINER = (
    "global_step current_epoch global_rank local_rank world_size max_epochs max_steps training"
    " validating sanity_checking accumulate_grad_batches".split()
)
FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__wrapped__")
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

    def has(self, value: Any) -> bool:
        return id(_unwrapped(value)) in self._numbers

    def encode(self, value: Any, depth: int = 0) -> Any:
        """An object that cannot be held stops a replay only if the step uses it."""
        try:
            return self._encode(value, depth)
        except (TypeError, ValueError, RuntimeError, AttributeError, LookupError):
            return _missing(value)

    def _encode(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str:
            return mask_setting("", value)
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
            return [_SEQUENCES[kind], *map(each, mask_setting("", value))]
        if kind is collections.deque:
            return ["deque", value.maxlen, each(list(value))]
        if kind in _DICTS:
            keys = (key if type(key) is str else each(key) for key in value)
            items = (each(mask_setting(key, item)) for key, item in value.items())
            table = ["dict", *map(list, zip(keys, items, strict=True))]
            default: Any = getattr(value, "default_factory", None)
            default = default.__name__ if default in DEFAULTS.values() else each(default)
            return (
                table if kind is collections.OrderedDict else [kind.__name__ + "()", table, default]
            )
        if isinstance(value, enum.Enum):
            return ["attribute", _reference(kind), value.name]
        if isinstance(value, tuple):
            names = getattr(value, "_fields", [""] * len(value))
            return ["record", _reference(kind), *map(each, map(mask_setting, names, value))]
        if isinstance(value, functools.partial):
            return ["partial", each(value.func), each(value.args), each(value.keywords)]
        if inspect.ismethod(value):
            if _is_its_class_method(value):
                return ["attribute", each(value.__self__), value.__name__]
            return ["method", each(value.__self__), each(value.__func__)]
        if isinstance(value, FunctionType) and (closure := self._closure(value, depth)):
            return closure
        if torch.distributed.is_available() and value is torch.distributed.group.WORLD:
            return None
        if isinstance(value, property):
            return ["property", each(value.fget), each(value.fset)]
        if isinstance(value, staticmethod | classmethod):
            return [kind.__name__, each(value.__func__)]
        if isinstance(value, type) and (made := self._made_class(value, depth)):
            return made
        if inspect.isroutine(value) or isinstance(value, type) or kind.__name__ == "method-wrapper":
            return _reference(value)
        return self._object(value, depth)

    def _numpy(self, value: Any) -> Any:
        if not hasattr(value, "__len__"):
            return self.encode(value.item())
        return ["array", self._tensor(torch.tensor(value.copy()))]

    def _tensor(self, tensor: Tensor) -> Any:
        if id(tensor) not in self._numbers:
            value = self._whole_weights.get(id(tensor), tensor).detach()
            if type(value) is not Tensor or value.is_meta:
                return _missing(tensor)
            self._numbers[id(tensor)] = (len(self.tensors), tensor)
            self.tensors.append(value)
        trained = tensor.requires_grad and not has_history(tensor)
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
                    slot.source,
                ]
                if isinstance(slot, ExternalTensor)
                else None
            )
        return ["slot", self._numbers[id(slot)][0]]

    def _closure(self, function: FunctionType, depth: int) -> Any:
        """None for a function that goes by its name, or whose code cannot be found again."""
        if id(function) not in self._numbers:
            module = str(function.__globals__.get("__name__"))
            foreign = not is_allowed(module, "") or _is_left_out(module)
            if foreign or _has_a_name(function) or not (place := place_of(function.__code__)):
                return None
            self._numbers[id(function)] = (number := len(self.objects), function)
            self.objects.append(None)
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            state = {
                "cells": {name: self._captured(name, cell, depth + 1) for name, cell in cells},
                **{
                    name: self.encode(getattr(function, name, None), depth + 1)
                    for name in FUNCTION_FIELDS
                },
            }
            self.objects[number] = [module, _users_file(module), place, state]
        return ["closure", self._numbers[id(function)][0]]

    def _made_class(self, kind: type, depth: int) -> Any:
        """A class of modules that a library made at run time. None for any other."""
        if id(kind) not in self._numbers:
            if type(kind) is not type or not issubclass(kind, nn.Module) or _has_a_name(kind):
                return None
            if _users_file(kind.__module__) or not is_allowed(kind.__module__, ""):
                return None
            self._numbers[id(kind)] = (number := len(self.objects), kind)
            self.objects.append(None)
            members = {k: v for k, v in vars(kind).items() if k not in _OF_EVERY_CLASS}
            parts = (kind.__name__, kind.__bases__, members)
            self.objects[number] = [self.encode(each, depth + 1) for each in parts]
        return ["class", self._numbers[id(kind)][0]]

    def _captured(self, name: str, cell: CellType, depth: int) -> Any:
        """A closure may have caught a dataset or a logger's client, which are no part of a step."""
        try:
            value = cell.cell_contents
        except ValueError:
            return ["missing", name]
        if all(map(_is_of_a_model, value if isinstance(value, list | tuple) else [value])):
            return self.encode(mask_setting(name, value), depth)
        return ["missing", name]

    def _object(self, value: Any, depth: int) -> Any:
        value = _unwrapped(value)
        if id(value) not in self._numbers:
            kind = class_before_sharding(value)
            if kind.__name__ == "Trainer" and not isinstance(value, nn.Module):
                return self.encode(_trainer_stand_in(value), depth)
            reference, state = self.encode(kind, depth + 1), _state_of(value)
            unwanted = _is_left_out(kind.__module__)
            unwanted &= not isinstance(value, nn.Module)
            full = len(self.objects) >= _MAX_OBJECTS
            if unwanted or full or state is None or reference[0] == "missing":
                return _missing(value)
            self._numbers[id(value)] = (number := len(self.objects), value)
            self.objects.append(None)
            items = dict(value) if isinstance(value, dict) else {}
            tables = map(collections.OrderedDict, (state, items))
            self.objects[number] = [reference, *(self.encode(x, depth + 1) for x in tables)]
        return ["object", self._numbers[id(value)][0]]


def _unwrapped(value: Any) -> Any:
    if isinstance(value, nn.parallel.DistributedDataParallel):
        return _unwrapped(value.module)
    inner = compiled_inside(value) if isinstance(value, nn.Module) else None
    return value if inner is None else _unwrapped(inner)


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
    return ["name", module, name, _users_file(module)]


def _users_file(module: str) -> str:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return file if file and sites.owner_of(file) == "user" else ""


def _is_left_out(module: str) -> bool:
    return module.startswith(_LEFT_OUT) and not module.startswith(_AROUND_FORWARD)


def _has_a_name(value: FunctionType | type) -> bool:
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value or (not isinstance(value, type) and bool(resolve_name(value)))


def _trainer_stand_in(trainer: Any) -> SimpleNamespace:
    """What a Lightning module reads through `self.global_step`, `self.print` and their like."""
    known = {name: getattr(trainer, name, None) for name in _OF_A_TRAINER}
    plain = {name: value for name, value in known.items() if type(value) in (int, bool)}
    return SimpleNamespace(**plain, is_global_zero=False, logger=None, loggers=[])


def _is_its_class_method(method: MethodType) -> bool:
    owner, name = method.__self__, getattr(method, "__name__", "")
    if isinstance(owner, type):
        return getattr(owner, name, None) == method
    replaced = name in getattr(owner, "__dict__", ())
    return not replaced and getattr(type(owner), name, None) is method.__func__


def _is_of_a_model(value: Any) -> bool:
    kind = type(value)
    if isinstance(value, Tensor):
        return isinstance(value, nn.Parameter) or value.numel() <= _MAX_CAPTURED_ELEMENTS
    if isinstance(value, dict | list | tuple | set):
        return len(value) <= _MAX_CAPTURED_ITEMS
    settings = kind.__name__.endswith(("Config", "Namespace")) or dataclasses.is_dataclass(value)
    plain = kind in _PLAIN or isinstance(value, enum.Enum) or kind.__module__.startswith("torch")
    return settings or plain or callable(value)


def _missing(value: Any) -> Any:
    named = isinstance(value, type) or inspect.isroutine(value)
    return ["missing", getattr(value if named else type(value), "__qualname__", "a function")]
