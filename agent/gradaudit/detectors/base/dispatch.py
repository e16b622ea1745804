"""Telling each detector of the events that it has a method for."""

from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Detector

P = ParamSpec("P")
T = TypeVar("T")


class Detectors:
    def __init__(self, kinds: Iterable[type[Detector]], context: Context) -> None:
        self._all = [kind(context) for kind in kinds]
        self._listeners: dict[object, list[tuple[Detector, Callable[..., Any]]]] = {}

    def tell(
        self, event: Callable[Concatenate[Any, P], T | None], *args: P.args, **kwargs: P.kwargs
    ) -> T | None:
        """`event` is a method of `Detector` or `DeepDetector`. Return the first answer to it."""
        if (listeners := self._listeners.get(event)) is None:
            name = event.__name__
            listeners = self._listeners[event] = [
                (each, getattr(each, name))
                for each in self._all
                if getattr(type(each), name, event) is not event
            ]
        first: T | None = None
        for detector, method in listeners:
            try:
                answer = None if detector.switched_off else method(*args)
            except Exception as error:
                detector.switch_off(error)
            else:
                first = answer if first is None else first
        return first
