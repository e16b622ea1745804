"""What a replay finds in the place of an object that has not been copied."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any


class Sink:
    """Stands for a log file, a progress bar or an experiment tracker, and drops what it is told."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "Sink":
        return self

    __enter__ = __call__

    def __exit__(self, *_: object) -> None:
        pass


class Deferred:
    """Passes each use on to what `resolve` returns. Most objects far from a model get none."""

    __slots__ = ("__weakref__", "_kind", "_resolve")

    def __init__(self, kind: type, resolve: Callable[[], Any]) -> None:
        object.__setattr__(self, "_kind", kind)
        object.__setattr__(self, "_resolve", resolve)

    def __getattribute__(self, name: str) -> Any:
        kind = object.__getattribute__(self, "_kind")
        return kind if name == "__class__" else getattr(_resolved(self), name)

    def __iter__(self) -> Iterator[Any]:
        """`map` and `zip` ask for this as they are copied, which is not yet a use."""
        return self if hasattr(self.__class__, "__next__") else iter(_resolved(self))

    def __next__(self) -> Any:
        return next(_resolved(self))


def _resolved(deferred: Deferred) -> Any:
    return object.__getattribute__(deferred, "_resolve")()


def _passing_on(action: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: action(_resolved(self), *args, **kwargs)


def _call_method(name: str, target: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(target, f"__{name}__")(*args, **kwargs)


for _name in "getitem setitem delitem contains eq lt le gt ge add sub mul truediv index".split():
    setattr(Deferred, f"__{_name}__", _passing_on(getattr(operator, _name)))
for _action in (setattr, delattr, len, bool, int, float, str, repr, hash):
    setattr(Deferred, f"__{_action.__name__}__", _passing_on(_action))
for _name in "call enter exit radd rmul".split():
    setattr(Deferred, f"__{_name}__", _passing_on(functools.partial(_call_method, _name)))
