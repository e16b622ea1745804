"""Finding and replacing values inside the containers that scripts pass to and from models."""

import copy
import enum
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

_MAX_DEPTH = 6
_LONG_LIST = 256
_DATASET = 2048
_NO_DATA = (torch.Tensor, ModuleType, enum.Enum, Optimizer, DataLoader, Dataset)
_ATOMS = frozenset(
    {int, float, bool, str, bytes, type(None), type(...), slice, torch.dtype, torch.device}
)


def find(value: Any, kind: Any = torch.Tensor, depth: int = _MAX_DEPTH) -> list[Any]:
    """Every instance of `kind` in `value`, in an order that depends only on its structure."""
    found: list[Any] = []
    _collect(value, kind, found, depth)
    return found


def _collect(value: Any, kind: Any, found: list[Any], depth: int) -> None:
    if isinstance(value, kind):
        found.append(value)
    elif type(value) not in _ATOMS and depth:
        for _, child in _children(value):
            _collect(child, kind, found, depth - 1)


def replace(
    value: Any,
    kind: Any,
    substitute: Callable[[Any, str], Any],
    path: str = "",
    depth: int = _MAX_DEPTH,
) -> Any:
    """Copy `value`'s containers, with `substitute(instance, its path)` for each `kind`."""
    if isinstance(value, kind):
        return substitute(value, path)
    if type(value) in _ATOMS or not depth:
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
        )
        for key, child in _children(value)
    }
    try:
        return _rebuild(value, children) if children else value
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
    rebuilt = object.__new__(type(value))
    for name, child in children.items():
        object.__setattr__(rebuilt, name, child)
    return rebuilt


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        plain_data = len(value) > _LONG_LIST and type(value[0]) in _ATOMS
        return [] if plain_data or len(value) > _DATASET else list(enumerate(value))
    if isinstance(value, dict):
        return [] if len(value) > _DATASET else list(value.items())
    if callable(value) or isinstance(value, _NO_DATA):
        return []
    # A copy of such an object would close what the original still uses.
    if any(hasattr(type(value), name) for name in ("__del__", "__next__", "close")):
        return []
    if fields := getattr(type(value), "__dataclass_fields__", None):
        named = {name: getattr(value, name, None) for name in fields}
        return list((named | getattr(value, "__dict__", {})).items())
    return list(getattr(value, "__dict__", {}).items())
