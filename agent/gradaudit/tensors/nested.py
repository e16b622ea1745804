"""Finding and replacing values inside the containers that scripts pass to and from models."""

import copy
import enum
import functools
import sys
import weakref
from collections.abc import Callable
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

# A longer list or dict is taken for a data set, and is passed over unless `longest` says otherwise.
LONGEST = 2048
ANY_LENGTH = sys.maxsize

_MAX_DEPTH = 6
_LONG_LIST = 256
_STANDARD = sys.stdlib_module_names - {"__main__"}
_NO_DATA = (torch.Tensor, torch.nn.Module, ModuleType, enum.Enum, Optimizer, DataLoader, Dataset)
ATOMS = frozenset(
    {int, float, bool, str, bytes, type(None), type(...), slice, torch.dtype, torch.device}
)


def find(
    value: Any, kind: Any = torch.Tensor, depth: int = _MAX_DEPTH, longest: int = LONGEST
) -> list[Any]:
    """Every instance of `kind` in `value`, in an order that depends only on its structure."""
    if isinstance(value, kind):
        return [value]
    found: list[Any] = []
    _collect(value, kind, found, depth, longest)
    return found


def in_operation(value: Any) -> list[torch.Tensor]:
    """The tensors among the arguments or results of one operation, however many they are."""
    if isinstance(value, torch.Tensor):
        return [value]
    found: list[torch.Tensor] = []
    for each in value if type(value) is tuple else (value,):
        if type(each) not in ATOMS:
            _collect(each, torch.Tensor, found, _MAX_DEPTH, ANY_LENGTH)
    return found


def limit_passed(value: Any) -> str:
    """The limit that keeps `find` from seeing a tensor in `value`, or an empty string."""
    seen = len(find(value))
    if len(find(value, longest=ANY_LENGTH)) > seen:
        return f"a list or dict is longer than the {LONGEST:,} items that are recorded"
    if len(find(value, depth=_MAX_DEPTH + 4)) > seen:
        return f"a tensor is nested deeper than the {_MAX_DEPTH} levels that are recorded"
    return ""


def _collect(value: Any, kind: Any, found: list[Any], depth: int, longest: int) -> None:
    if isinstance(value, kind):
        found.append(value)
    elif type(value) not in ATOMS and depth:
        for _, child in _children(value, longest):
            _collect(child, kind, found, depth - 1, longest)


def replace(
    value: Any,
    kind: Any,
    substitute: Callable[[Any, str], Any],
    path: str = "",
    depth: int = _MAX_DEPTH,
    longest: int = LONGEST,
) -> Any:
    """Copy `value`'s containers, with `substitute(instance, its path)` for each `kind`."""
    if isinstance(value, kind):
        return substitute(value, path)
    if type(value) in ATOMS or not depth:
        return value
    sequence, mapping = isinstance(value, list | tuple), isinstance(value, dict)
    if not (sequence or mapping or find(value, kind)):
        return value
    children = {
        key: replace(
            child,
            kind,
            substitute,
            f"{path}[{key!r}]" if sequence or mapping else f"{path}.{key}",
            depth - 1,
            longest,
        )
        for key, child in _children(value, longest)
    }
    try:
        return _rebuild(value, children) if children else value
    except Exception:  # A container that refuses to be copied is used as it is.
        return value


def replace_in_call(
    args: Any, kwargs: dict[str, Any], substitute: Callable[[Any, str], Any], longest: int
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`replace` for tensors, made quick for a call's arguments."""
    positional, named = list(args), dict(kwargs)
    given: tuple[tuple[str, Any, Any], ...] = (("args", positional, enumerate(args)),)
    if not ATOMS.issuperset(map(type, named.values())):
        given += (("kwargs", named, kwargs.items()),)
    for name, values, items in given:
        for key, value in items:
            if isinstance(value, torch.Tensor):
                values[key] = substitute(value, f"{name}[{key!r}]")
            elif type(value) not in ATOMS:
                path = f"{name}[{key!r}]"
                values[key] = replace(
                    value, torch.Tensor, substitute, path, _MAX_DEPTH - 1, longest
                )
    return tuple(positional), named


def cast_floats(value: Any, dtype: torch.dtype | None) -> Any:
    """As a wrapper's mixed precision does. With no dtype, nothing changes."""
    if dtype is None:
        return value
    return replace(
        value, torch.Tensor, lambda each, _: each.to(dtype) if each.is_floating_point() else each
    )


def copy_containers(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """Also those that hold no tensor yet, as a cache does before the call that fills it."""
    if type(value) in ATOMS or isinstance(value, torch.Tensor) or not depth:
        return value
    children = {key: copy_containers(each, depth - 1) for key, each in _children(value, LONGEST)}
    try:
        return _rebuild(value, children) if children or type(value) in (list, dict) else value
    except Exception:  # A container that refuses to be copied is used as it is.
        return value


def _rebuild(value: Any, children: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        items = children.values()
        return (
            tuple.__new__(type(value), items) if hasattr(value, "_fields") else type(value)(items)
        )
    if isinstance(value, list | dict):
        rebuilt: Any = copy.copy(value)
        for key, child in children.items():
            rebuilt[key] = child
        return rebuilt
    base: Any = SimpleNamespace if isinstance(value, SimpleNamespace) else object
    rebuilt = base.__new__(type(value))
    in_table = getattr(value, "__dict__", ())
    for name, child in children.items():
        if name in in_table:  # A property of that name may have no setter.
            vars(rebuilt)[name] = child
        else:
            object.__setattr__(rebuilt, name, child)
    if callable(value):
        _adopt_stores(value, rebuilt, children)
    return rebuilt


def _adopt_stores(original: Any, rebuilt: Any, children: dict[str, Any]) -> None:
    """The stores of a graph's batch refer to it weakly, and their copies must refer to its copy."""
    for name, child in children.items():
        before = getattr(original, name)
        pairs = [(child, before)]
        if type(child) is dict:
            pairs = list(zip(child.values(), before.values(), strict=True))
        for table in (getattr(new, "__dict__", {}) for new, old in pairs if new is not old):
            for key, each in table.items():
                if type(each) is weakref.ref and each() is original:
                    table[key] = weakref.ref(rebuilt)


def _children(value: Any, longest: int) -> list[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        plain_data = len(value) > _LONG_LIST and type(value[0]) in ATOMS
        return [] if plain_data or len(value) > longest else list(enumerate(value))
    if isinstance(value, dict):
        return [] if len(value) > longest else list(value.items())
    kind: Any = type(value)
    # Of what can be called, only a mapping is data, as the batches of torch-geometric are.
    if isinstance(value, _NO_DATA) or (callable(value) and not hasattr(kind, "keys")):
        return []
    # A copy of such an object would close what the original still uses.
    if hasattr(kind, "__del__") or hasattr(kind, "__next__") or hasattr(kind, "close"):
        return []
    attributes = list(getattr(value, "__dict__", {}).items())
    if getattr(kind, "__slots__", None) and kind.__module__.partition(".")[0] not in _STANDARD:
        for name in _slot_names(kind):
            attributes += [(name, getattr(value, name))] if hasattr(value, name) else []
    return attributes


@functools.lru_cache(maxsize=256)
def _slot_names(kind: Any) -> list[str]:
    members = (each for base in kind.__mro__ for each in vars(base).items())
    return [name for name, each in members if type(each) is MemberDescriptorType]
