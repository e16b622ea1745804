"""Copies of the script's functions and classes, which find copies of their variables."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, cast

import torch
from torch import Tensor

from gradaudit import sites
from gradaudit.diagnose.isolation import kinds
from gradaudit.record.variables import Variable, names_used

_LEFT_OUT = frozenset({"__dict__", "__weakref__", "__del__"})


class _Globals(dict[str, Any]):
    """A module's variables, each copied when it is first read."""

    def __init__(self, real: dict[str, Any], copy_of: Callable[[Any], Any]) -> None:
        super().__init__({name: real[name] for name in list(real) if name.startswith("__")})
        self._real, self._copy_of = real, copy_of

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self._copy_of(self._real[name]))


class _Module:
    """One of the script's own Python modules, as `config` is in `config.step += 1`."""

    def __init__(self, names: _Globals) -> None:
        self.__dict__ = names

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__[name]
        except KeyError:
            raise AttributeError(name) from None


class _Unannounced:
    """As a first base, it keeps a copied class out of the registries that its bases keep."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


class CodeCopies:
    def __init__(
        self,
        copy_of: Callable[[Any], Any],
        remember: Callable[[Any, Any], Any],
        rewound: Iterable[Variable],
        *,
        keeps_classes: bool,
    ) -> None:
        """Compiled code would compile again for another class, so its replay `keeps_classes`."""
        self._copy_of, self._remember, self._keeps_classes = copy_of, remember, keeps_classes
        self._rewound = {(id(each.owner), each.name) for each in rewound}
        self._globals: dict[int, _Globals] = {}
        self._stateless: set[int] = set()
        self._without_finalizer: dict[type, type] = {}

    def globals_of(self, real: dict[str, Any]) -> dict[str, Any]:
        if type(real) is not _Globals and id(real) not in self._globals:
            self._globals[id(real)] = _Globals(real, self._copy_of)
        return self._globals.get(id(real), real)

    def module(self, real: ModuleType) -> Any:
        return _Module(self.globals_of(vars(real)))  # type: ignore[arg-type]

    def cell(self, real: CellType) -> CellType:
        cell: CellType = self._remember(real, CellType())
        with contextlib.suppress(ValueError):  # It is empty.
            cell.cell_contents = self._copy_of(real.cell_contents)
        return cell

    def function(self, real: FunctionType) -> FunctionType:
        """A library's keeps its globals. Its closure may still lead to the model."""
        if not self._reaches_state(real):
            return real
        names = self.globals_of(real.__globals__) if _is_users(real) else real.__globals__
        cells = tuple(map(self._copy_of, real.__closure__ or ()))
        function = FunctionType(real.__code__, names, real.__name__, None, cells)
        self._remember(real, function)
        function.__module__, function.__qualname__ = real.__module__, real.__qualname__
        function.__defaults__ = self._copy_of(real.__defaults__)
        function.__kwdefaults__ = self._copy_of(real.__kwdefaults__)
        vars(function).update(self._copy_of(vars(real)))
        return function

    def kind(self, real: type) -> type:
        if self._keeps_classes or not self._reaches_state(real):
            return real
        bases = tuple(map(self._copy_of, real.__bases__))
        own = {n: v for n, v in vars(real).items() if not _is_part_of_the_layout(n, v)}
        names = {"__qualname__": real.__qualname__, **own}
        first = () if any(issubclass(each, _Unannounced) for each in bases) else (_Unannounced,)
        placeholders = {name: value for name, value in names.items() if name.startswith("__")}
        kind: Any = self._remember(real, _new_class(real, (*first, *bases), placeholders))
        for name, value in own.items():
            if _is_code(value) or not name.startswith("__"):
                type.__setattr__(kind, name, self._copy_of(value))
        if issubclass(kind, torch.autograd.Function):  # This gives it a class for its nodes.
            type(kind).__init__(kind, real.__name__, bases, {})
        return cast(type, kind)

    def without_finalizer(self, kind: type) -> type:
        """A copy's `__del__` would close what the script's own object still uses."""
        if hasattr(kind, "__del__") and kind not in self._without_finalizer:
            names = {"__del__": lambda self: None, "__slots__": (), "__module__": kind.__module__}
            bases = (kind,) if issubclass(kind, _Unannounced) else (_Unannounced, kind)
            self._without_finalizer[kind] = _new_class(kind, bases, names)
        return self._without_finalizer.get(kind, kind)

    def clear(self) -> None:
        for each in self._globals.values():
            each.clear()

    def _reaches_state(self, start: Any) -> bool:
        """Whether this code can get at anything that a replay must have a copy of."""
        seen, pending = set[int](), [start]
        while pending:
            if id(value := pending.pop()) not in seen and id(value) not in self._stateless:
                seen.add(id(value))
                for each in self._reached_from(value):
                    if each is _STATE:
                        return True
                    pending.append(each)
        self._stateless |= seen
        return False

    def _reached_from(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if kind is FunctionType:
            yield from self._reached_from_function(value)
        elif issubclass(kind, type):
            yield from self._reached_from_class(value)
        elif kind is tuple:
            yield from value
        elif kind in (staticmethod, classmethod):
            yield value.__func__
        elif kind is property:
            yield from (value.fget, value.fset)
        elif kind is MethodType:
            yield from (value.__func__, value.__self__)
        elif kind is type(len):
            yield value.__self__
        elif issubclass(kind, ModuleType):
            if kinds.is_users_module(value) or kinds.is_tracker(value.__name__):
                yield _STATE
        elif issubclass(kind, Tensor) or kinds.treatment_of(kind) != kinds.SHARED:
            yield _STATE

    def _reached_from_function(self, function: FunctionType) -> Iterator[Any]:
        code, names = function.__code__, function.__globals__
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield cell.cell_contents
            if name in names_used(code, "STORE_DEREF") or (id(cell), name) in self._rewound:
                yield _STATE
        if _is_users(function):
            read = names_used(code, "LOAD_GLOBAL")
            rewound = any((id(names), name) in self._rewound for name in read)
            if (
                rewound
                or vars(function).keys() - {"__wrapped__"}
                or names_used(code, "STORE_GLOBAL")
            ):
                yield _STATE
            yield from map(names.get, read)

    def _reached_from_class(self, kind: type) -> Iterator[Any]:
        """A library's class leads on only through a base of the script's, as FSDP's classes do."""
        if issubclass(kind, Tensor | tuple | BaseException) or kinds.is_immutable(kind):
            return
        yield from kind.__bases__
        for name, value in vars(kind).items() if sites.is_users_class(kind) else ():
            if _is_code(value) or not name.startswith(("__", "_abc_", "_backward_cls")):
                yield _STATE if type(value) in (int, float, bool, type(None)) else value


_STATE = object()


def _new_class(like: type, bases: tuple[type, ...], names: dict[str, Any]) -> type:
    """It runs no code of the metaclass's."""
    bases = tuple(each for each in bases if each is not object)
    return type.__new__(type(like), like.__name__, bases, names)


def _is_part_of_the_layout(name: str, value: Any) -> bool:
    return name in _LEFT_OUT or type(value) is MemberDescriptorType


def _is_code(value: Any) -> bool:
    return type(value) in (FunctionType, staticmethod, classmethod, property)


def _is_users(function: FunctionType) -> bool:
    return sites.owner_of(function.__code__.co_filename) == "user"
