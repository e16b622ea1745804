"""Flags and counters that a model's code keeps outside its modules. A replay rewinds them too."""

import contextlib
import dis
import functools
from collections import deque
from collections.abc import Iterable
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from gradaudit import sites

SCALARS = frozenset({int, float, bool, str, type(None)})

_MAX_VARIABLES = 256
_MAX_TABLE = 32
_CALL_DEPTH = 3


class Variable(NamedTuple):
    """A global, an entry of a small dict, an attribute, or a closure's cell."""

    owner: Any
    name: Any
    value: Any = None

    def read(self) -> Any:
        if isinstance(self.owner, CellType):
            return self.owner.cell_contents
        table = self.owner if isinstance(self.owner, dict) else vars(self.owner)
        return table.get(self.name, ...)

    def write(self, value: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner[self.name] = value
        elif isinstance(self.owner, CellType):
            self.owner.cell_contents = value
        elif not isinstance(self.owner, type):
            vars(self.owner)[self.name] = value
        elif self.read() is not value:  # Setting it would make compiled code compile again.
            setattr(self.owner, self.name, value)


def find_variables(modules: Iterable[nn.Module]) -> list[Variable]:
    """Those in the user's code that these modules hold or call."""
    return _Search(modules).found


class _Search:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.found: list[Variable] = []
        seen: set[int] = set()
        pending: deque[tuple[Any, int]] = deque()
        for module in modules:
            held = (value for name, value in vars(module).items() if not name.startswith("_mod"))
            pending.extend((each, _CALL_DEPTH) for each in (*type(module).__mro__, *held))
        while pending and len(self.found) < _MAX_VARIABLES:
            value, depth = pending.popleft()
            if type(value) not in SCALARS and id(value) not in seen:
                seen.add(id(value))
                pending.extend((each, depth - 1) for each in self._look_into(value) if depth)

    def _look_into(self, value: Any) -> Iterable[Any]:
        """Note the variables that `value` holds, and return what else it refers to."""
        if isinstance(value, FunctionType):
            return self._look_into_function(value)
        if isinstance(value, type):
            if not sites.is_users_class(value):
                return ()
            self._note(value, [name for name in vars(value) if not name.startswith("__")])
            return vars(value).values()
        plain = sites.is_users_class(type(value)) or type(value).__name__.endswith("Namespace")
        table = getattr(value, "__dict__", None) if plain else value
        if type(table) is dict and len(table) <= _MAX_TABLE and not isinstance(value, nn.Module):
            if table is not value and hasattr(type(value), "__weakref__"):
                self._note(value, table)
            elif SCALARS.issuperset(map(type, table.values())):  # It cannot lead to the model.
                self._note(table, table)
        return ()

    def _look_into_function(self, function: FunctionType) -> list[Any]:
        code = function.__code__
        if sites.owner_of(code.co_filename) != "user":
            return [vars(function).get("__wrapped__")]
        stored = names_used(code, "STORE_DEREF")
        self._note(function.__globals__, names_used(code, "STORE_GLOBAL"))
        reached = [function.__globals__.get(name) for name in names_used(code, "LOAD_GLOBAL")]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                reached.append(cell.cell_contents)
                self._note(cell, stored & {name})
        return reached

    def _note(self, owner: Any, names: Iterable[Any]) -> None:
        variables = (Variable(owner, name) for name in names)
        self.found += [each for each in variables if type(each.read()) in SCALARS]


@functools.lru_cache(maxsize=16_384)
def names_used(code: CodeType, instruction: str) -> frozenset[str]:
    return frozenset(
        each.argval for each in dis.get_instructions(code) if each.opname == instruction
    )
