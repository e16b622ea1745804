"""The way back from `encoding`. Objects are filled in, never constructed or unpickled."""

import collections
import functools
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import resolve_name

from gradaudit.capsule.code.closures import code_at, undefined_names
from gradaudit.capsule.code.scripts import Scripts
from gradaudit.capsule.encoding import DEFAULTS, FUNCTION_FIELDS, is_allowed
from gradaudit.capsule.errors import CANNOT_HOLD, CapsuleError
from gradaudit.record.entries import ExternalTensor, Slot

_OBJECTS = ("object", "closure", "class")


class Missing:
    """Stands for what a capsule cannot hold, such as a lambda. Only using it is an error."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise LookupError(self._reason)

    __getitem__ = __iter__ = __call__

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(vars(self).get("_reason"))


class Decoder:
    def __init__(self, part: Mapping[str, Any], scripts: Scripts, device: torch.device) -> None:
        self._part = part
        self._scripts = scripts
        self._device = device
        self._device_types = ("cpu", device.type)
        # For each slot that came from outside the step, the entry inside which it was made.
        self.sources: dict[int, int | None] = {}
        # Why each hook of a module, or wrapper of its forward, is left out.
        self.lost_hooks: list[str] = []
        self._incomplete: dict[types.FunctionType, str] = {}
        self._made: dict[tuple[str, int], Any] = {}

    def decode(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        kind, *rest = data
        if kind in ("tensor", "parameter", "slot", *_OBJECTS):
            if kind in _OBJECTS and self._part["objects"][rest[0]] is None:
                return Missing(f"{CANNOT_HOLD} an object")
            if (kind, rest[0]) not in self._made:
                self._made[kind, rest[0]] = self._make(kind, *rest)
            return self._made[kind, rest[0]]
        if kind == "dict":
            return collections.OrderedDict((self.decode(k), self.decode(v)) for k, v in rest)
        return self._build(kind, [self.decode(each) for each in rest])

    def _build(self, kind: str, parts: list[Any]) -> Any:
        match kind, parts:
            case "list", _:
                return parts
            case "tuple" | "set" | "size", _:
                return {"tuple": tuple, "set": set, "size": torch.Size}[kind](parts)
            case "dict()", [table, _]:
                return dict(table)
            case "Counter()", [table, _]:
                return collections.Counter(table)
            case "defaultdict()", [table, default]:
                make = DEFAULTS[default] if isinstance(default, str) else default
                return collections.defaultdict(make, table)
            case "deque", [longest, items]:
                return collections.deque(items, longest)
            case "slice", _:
                return slice(*parts)
            case "complex", _:
                return complex(*parts)
            case "ellipsis", _:
                return ...
            case "constant", [name]:
                return getattr(torch, name)
            case "device", [name]:
                return torch.device(name) if name == "cpu" else self._device
            case "generator", [device, state] if torch.device(device).type in self._device_types:
                own = "cpu" if device == "cpu" else self._device
                return torch.Generator(own).set_state(state.cpu())
            case "generator", [device, _]:
                return Missing(f"{CANNOT_HOLD} a generator of {device} on this machine")
            case "array", [tensor]:
                return tensor.cpu().numpy()
            case "record", [type() as record, *items]:
                return tuple.__new__(record, items) if hasattr(record, "_fields") else tuple(items)
            case "partial", [function, args, keywords]:
                return functools.partial(function, *args, **keywords)
            case "attribute", [owner, name] if not name.startswith("__"):
                return owner if isinstance(owner, Missing) else getattr(owner, name)
            case "method", [owner, function]:
                absent = next((x for x in (owner, function) if isinstance(x, Missing)), None)
                return types.MethodType(function, owner) if absent is None else absent
            case "property", [read, write]:
                return property(read, write)
            case "staticmethod" | "classmethod", [function]:
                return staticmethod(function) if kind == "staticmethod" else classmethod(function)
            case "torch", [name]:
                function = functools.reduce(getattr, name.split(".")[1:], torch)
                return function if resolve_name(function) else Missing(f"{CANNOT_HOLD} {name}")
            case "name", [module, name, file] if is_allowed(module, name):
                return self._find(module, name, file)
        return Missing(f"{CANNOT_HOLD} {parts[0] if parts else kind}")

    def _find(self, module: str, name: str, file: str) -> Any:
        try:
            return self._scripts.find(module, name, file)
        except LookupError as error:
            return Missing(f"{name} cannot be loaded: {error}")

    def _make(self, kind: str, number: int, requires_grad: bool = False) -> Any:
        if kind == "object":
            return self._object(number)
        if kind == "class":
            return self._class(number)
        if kind == "closure":
            return self._closure(number)
        if kind == "slot":
            given = self._part["slots"][number]
            if given is None:
                return Slot()
            value, name, requires_grad, node_name, source = map(self.decode, given)
            self.sources[number] = source
            return ExternalTensor.of(
                value,
                name=name,
                copied=True,
                requires_grad=requires_grad,
                has_history=bool(node_name),
                node_name=node_name,
            )
        tensor: Tensor = self._part["tensors"][number]
        return nn.Parameter(tensor, requires_grad) if kind == "parameter" else tensor

    def _class(self, number: int) -> Any:
        name, bases, members = self._part["objects"][number]
        bases = self.decode(bases)
        if absent := [each for each in bases if not isinstance(each, type)]:
            return absent[0]
        made = self._made["class", number] = type(name, bases, {})
        for member, value in self.decode(members).items():
            setattr(made, member, value)
        return made

    def _closure(self, number: int) -> Any:
        module, file, place, state = self._part["objects"][number]
        name = ".".join(each[0] for each in place)
        try:
            if not is_allowed(module, ""):
                raise LookupError(f"{module} is not a model's code")
            home = self._scripts.module(module, file)
            code = code_at(home.__file__ or "", place)
        except LookupError as error:
            return Missing(f"{name} cannot be loaded: {error}")
        cells = {each: types.CellType() for each in code.co_freevars}
        function = types.FunctionType(code, vars(home), closure=tuple(cells.values()))
        self._made["closure", number] = function
        for variable in cells.keys() & state["cells"].keys():
            cells[variable].cell_contents = value = self.decode(state["cells"][variable])
            if isinstance(value, Missing):
                self._incomplete[function] = f"{CANNOT_HOLD} the {variable} of {name}"
        for field in FUNCTION_FIELDS:
            if (value := self.decode(state[field])) is not None and not isinstance(value, Missing):
                setattr(function, field, value)
        if undefined := undefined_names(function):
            self._incomplete[function] = f"{CANNOT_HOLD} the {undefined[0]} of {name}"
        return function

    def _is_lost(self, hook: Any) -> bool:
        """Most hooks and wrappers only watch, so the step is tried without one that cannot run."""
        function = getattr(hook, "__func__", None) if isinstance(hook, types.MethodType) else hook
        reason = vars(hook)["_reason"] if isinstance(hook, Missing) else ""
        if isinstance(function, types.FunctionType):
            reason = self._incomplete.get(function, "")
        # FSDP's own hooks are meant to go.
        self.lost_hooks += [reason] if reason and "FSDP" not in reason else []
        return bool(reason)

    def _object(self, number: int) -> Any:
        reference, state, items = self._part["objects"][number]
        kind = self.decode(reference)
        if not isinstance(kind, type):
            if isinstance(kind, Missing) and _is_a_module(state):
                raise CapsuleError(vars(kind)["_reason"])
            return kind
        try:
            made = self._made["object", number] = _builtin_base(kind).__new__(kind)
        except TypeError:  # Its state lies in C.
            return Missing(f"{CANNOT_HOLD} {kind.__name__}")
        for key, item in self.decode(items).items():
            _builtin_base(kind).__setitem__(made, key, item)
        for name, value in self.decode(state).items():
            if isinstance(made, nn.Module) and "hook" in name and isinstance(value, dict):
                value = type(value)((k, v) for k, v in value.items() if not self._is_lost(v))
            compiled = name == "_compiled_call_impl" and isinstance(value, Missing)
            wraps_forward = compiled or (name == "forward" and self._is_lost(value))
            if hasattr(made, "__dict__") and not wraps_forward:
                vars(made)[name] = value
            elif not wraps_forward:
                object.__setattr__(made, name, value)
        if isinstance(made, nn.RNNBase):
            made.__setstate__(dict(vars(made)))
        return made


def _is_a_module(state: list[Any]) -> bool:
    return any(name == "_modules" for name, _ in state[1:])


def _builtin_base(kind: type) -> Any:
    bases = (collections.OrderedDict, dict, types.SimpleNamespace, object)
    return next(base for base in bases if issubclass(kind, base))
