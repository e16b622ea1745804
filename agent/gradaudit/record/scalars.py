"""Copies of the numbers and flags that a forward may read or change, in modules and around them.

A large model has thousands, so a healthy step runs no Python code for any one of them.
"""

import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CellType
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradaudit.record.buffers import Place, TensorCopier, TensorCopy
from gradaudit.record.variables import SCALARS, find_variables
from gradaudit.record.variables import Variable as Variable

# Of the tensors that modules keep as plain attributes, those up to this size are copied.
COPIED_ELEMENTS = 1 << 12
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_CONTENTS = operator.attrgetter("cell_contents")
_GET = weakref.ref.__call__


class Attribute(NamedTuple):
    module: nn.Module
    name: str
    value: Any


class ScalarCopy(NamedTuple):
    source: "Scalars"
    places: Sequence[Place]
    values: list[Any]
    tensors: TensorCopy | None
    variable_values: list[Any]

    def attributes(self) -> Iterator[Attribute]:
        for (owner, name), value in zip(self.places, self.values, strict=True):
            if type(value) in SCALARS and (module := self.source.modules[owner]()) is not None:
                yield Attribute(module, name, value)
        for each in self.tensors.saved() if self.tensors else ():
            yield Attribute(each.module, each.name, each.value)

    def variables(self) -> Iterator[Variable]:
        for (owner, name), value in zip(self.source.variables, self.variable_values, strict=False):
            if type(value) in SCALARS and (held := owner()) is not None:
                yield Variable(held, name, value)


class Scalars:
    """It holds modules and the script's objects weakly, since any may lead back to the model."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.modules = list(map(weakref.ref, modules))
        self._size = -1
        self._places: list[Place] = []
        self._owners: list[int] = []
        self._names: list[str] = []
        # Tensors, and whatever has been a scalar only for a while.
        self._others: list[Place] = []
        self._copier = TensorCopier(self.modules, largest=COPIED_ELEMENTS)
        found = find_variables(modules)
        tables = [each for each in found if isinstance(each.owner, dict)]
        cells = [each for each in found if isinstance(each.owner, CellType)]
        objects = [each for each in found if not isinstance(each.owner, dict | CellType)]
        self._tables = [each.owner for each in tables], [each.name for each in tables]
        self._cells = [each.owner for each in cells]
        self._objects = [weakref.ref(each.owner) for each in objects], [e.name for e in objects]
        owners: list[Callable[[], Any]] = [_strongly(each.owner) for each in (*tables, *cells)]
        names = [each.name for each in (*tables, *cells, *objects)]
        self.variables: list[tuple[Callable[[], Any], Any]] = list(
            zip([*owners, *self._objects[0]], names, strict=True)
        )

    def copy(self) -> ScalarCopy:
        """Raises `TypeError` once one of the modules is gone."""
        tables = list(map(vars, map(_GET, self.modules)))
        values = list(map(dict.get, map(tables.__getitem__, self._owners), self._names))
        size = sum(map(len, tables))
        if size != self._size or not SCALARS.issuperset(map(type, values)):
            self._size, values = size, self._find(tables)
        places, tensors = self._places, None
        if others := self._others:
            tensors, places = self._copier.copy(tables, others, False), places + others
            for owner, name in others:
                value = tables[owner].get(name, ...)
                values.append(value if type(value) in SCALARS else ...)
        variables = self._variable_values() if self.variables else []
        return tuple.__new__(ScalarCopy, (self, places, values, tensors, variables))

    def _variable_values(self) -> list[Any]:
        try:
            values = [*map(dict.get, *self._tables), *map(_CONTENTS, self._cells)]
            owners = map(vars, map(_GET, self._objects[0]))
            values += map(operator.getitem, owners, self._objects[1])
        except (TypeError, KeyError, ValueError):  # An object, an attribute or a cell is gone.
            return []
        plain = SCALARS.issuperset(map(type, values))
        return values if plain else [each if type(each) in SCALARS else ... for each in values]

    def _find(self, tables: list[dict[str, Any]]) -> list[Any]:
        """Sort the attributes anew, and return the values of those that are always scalars."""
        scalars, others, found = set(self._places), dict.fromkeys(self._others), {}
        for owner, table in enumerate(tables):
            for name, value in table.items():
                if name in _OF_EVERY_MODULE or (place := (owner, name)) in others:
                    continue
                if type(value) in SCALARS:
                    found[place] = value
                elif type(value) is Tensor or place in scalars:
                    others[place] = None
        self._places, self._others = list(found), list(others)
        self._owners, self._names = [owner for owner, _ in found], [name for _, name in found]
        return list(found.values())


def _strongly(value: Any) -> Callable[[], Any]:
    return lambda: value
