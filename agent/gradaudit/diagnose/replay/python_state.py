"""The Python objects that a forward can reach and change, so that a replay's changes are undone.

A routine overflow under a scaler is replayed too, so this guards healthy runs as well.
"""

import functools
import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from gradaudit import sites
from gradaudit.record.variables import names_used

_MAX_OBJECTS = 20_000
_MAX_ITEMS = 10_000
# How many references to follow from a module or a hook.
_DEPTH = 4
_ATOMS = (int, float, str, bytes, type(None), Tensor)


class PythonState:
    def __init__(self, roots: Sequence[Any]) -> None:
        self._undo: list[Callable[[], None]] = []
        self._numbers: list[tuple[Any, str, int | float]] = []
        self._seen: dict[int, Any] = {}
        pending = deque((root, _DEPTH) for root in roots)
        while pending and len(self._seen) < _MAX_OBJECTS + 8 * len(roots):
            value, depth = pending.popleft()
            if not isinstance(value, _ATOMS) and id(value) not in self._seen:
                self._seen[id(value)] = value
                reached = self._save(value, depth)
                pending.extend((each, depth - 1) for each in reached if depth)
        self.limit_passed = (
            f"the model refers to more than the {_MAX_OBJECTS:,} Python objects that are followed"
            if pending
            else ""
        )

    def restore(self) -> None:
        for undo in reversed(self._undo):
            undo()

    def changed_numbers(self) -> list[str]:
        """Counters in the objects that modules hold. Not all of them are rewound first."""
        return [
            f"{type(owner).__name__}.{name}"
            for owner, name, value in self._numbers
            if type(now := vars(owner).get(name)) is type(value) and now != value
        ]

    def _save(self, value: Any, depth: int) -> Iterable[Any]:
        """Note how to put `value` back, and return what it refers to."""
        if isinstance(value, list | dict | set | deque):
            return self._save_container(value)
        if isinstance(value, tuple):
            return value if len(value) <= _MAX_ITEMS else ()
        if isinstance(value, FunctionType):
            return self._save_function(value)
        if inspect.ismethod(value):
            return value.__self__, value.__func__
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, type):
            return self._save_class(value)
        if self._save_generator(value):
            return ()
        package = type(value).__module__.partition(".")[0]
        standard = package in sys.stdlib_module_names and package not in ("types", "__main__")
        # `fully_shard` derives a class from a module's, which is of `abc` if that one is abstract.
        standard &= not isinstance(value, nn.Module)
        if standard or type(state := getattr(value, "__dict__", None)) is not dict:
            return ()
        self._undo.append(functools.partial(_refill_dict, state, dict(state)))
        if isinstance(value, nn.Module):
            return [type(value), *(each for each in state.values() if _holds_something(each))]
        if depth == _DEPTH - 1:
            self._numbers += [(value, k, v) for k, v in state.items() if type(v) in (int, float)]
        return [type(value), *state.values()] if sites.is_users_class(type(value)) else ()

    def _save_container(self, value: Any) -> Iterable[Any]:
        if len(value) > _MAX_ITEMS:
            if isinstance(value, list):
                self._undo.append(functools.partial(value.__delitem__, slice(len(value), None)))
            return ()
        if isinstance(value, dict):
            self._undo.append(functools.partial(_refill_dict, value, dict(value)))
            return list(value.values())
        self._undo.append(functools.partial(_refill, value, list(value)))
        return list(value)

    def _save_function(self, function: FunctionType) -> Iterable[Any]:
        if sites.owner_of(function.__code__.co_filename) == "hidden":
            return [vars(function).get("__wrapped__")]
        read = names_used(function.__code__, "LOAD_GLOBAL")
        stored = names_used(function.__code__, "STORE_GLOBAL")
        names = function.__globals__
        self._undo.append(
            functools.partial(names.update, {n: names[n] for n in stored & names.keys()})
        )
        reached = list(function.__defaults__ or ())
        if sites.owner_of(function.__code__.co_filename) == "user":
            reached += [names.get(name) for name in read]
        for cell in filter(_is_filled, function.__closure__ or ()):
            reached.append(cell.cell_contents)
            self._undo.append(functools.partial(setattr, cell, "cell_contents", reached[-1]))
        return reached

    def _save_class(self, kind: type) -> Iterable[Any]:
        reached: list[Any] = []
        for each in filter(sites.is_users_class, kind.__mro__):
            for name, value in vars(each).items():
                reached.append(value.__func__ if isinstance(value, staticmethod) else value)
                if type(value) in (int, float, bool):
                    self._undo.append(functools.partial(_reset, each, name, value))
        return reached

    def _save_generator(self, value: Any) -> bool:
        if type(value) is random.Random:
            self._undo.append(functools.partial(value.setstate, value.getstate()))
        elif not type(value).__module__.startswith("numpy.random"):
            return False
        elif hasattr(value, "bit_generator"):
            bits = value.bit_generator
            self._undo.append(functools.partial(setattr, bits, "state", bits.state))
        elif hasattr(value, "get_state"):
            self._undo.append(functools.partial(value.set_state, value.get_state()))
        return True


def _holds_something(value: Any) -> bool:
    """The sandbox replaces a module's containers, so an empty one needs no more care."""
    return not isinstance(value, dict | set) or bool(value)


def _is_filled(cell: CellType) -> bool:
    try:
        return cell.cell_contents is not cell
    except ValueError:
        return False


def _reset(kind: type, name: str, value: Any) -> None:
    if vars(kind).get(name) is not value:
        setattr(kind, name, value)


def _refill_dict(table: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key in table.keys() - before.keys():
        del table[key]
    for key, value in before.items():
        if key not in table or dict.__getitem__(table, key) is not value:
            table[key] = value


def _refill(container: Any, before: list[Any]) -> None:
    same = len(container) == len(before) and all(
        a is b for a, b in zip(container, before, strict=True)
    )
    if not same:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)
