"""Telling each detector of the events that it has a method for, while it has a use for them."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import EVERY_STEP, Detector, Event
from gradaudit.model.audited import AuditedModel

P = ParamSpec("P")
T = TypeVar("T")

# Each detector with its method. These are replaced and never changed, so they can be shared.
Listeners = dict[Detector, Callable[..., Any]]


class Detectors:
    def __init__(self, kinds: Iterable[type[Detector]], context: Context) -> None:
        context.schedule, context.models.on_new_optimizer = self, self.wake_all
        # Those that get every event of every model for now, and the same by event.
        self.busy: set[Detector] = set()
        self._of_busy: dict[Event, Listeners] = {event: {} for event in EVERY_STEP}
        # By event: how many listeners it has in all. Most have none, and are not worth a call.
        self.followers = dict.fromkeys(EVERY_STEP, 0)
        # For each model: the round at which each resting detector is due.
        self._due: dict[AuditedModel, dict[Detector, float]] = {}
        self._of_all: dict[Event, Listeners] = {}
        self._all = [kind(context) for kind in kinds]

    def tell(
        self, event: Callable[Concatenate[Any, P], T | None], *args: P.args, **kwargs: P.kwargs
    ) -> T | None:
        """Tell all detectors. `event` is a method of `Detector`. Return the first answer to it."""
        return self.tell_about(None, event, *args, **kwargs)

    def tell_about(
        self,
        models: Sequence[AuditedModel] | None,
        event: Callable[Concatenate[Any, P], T | None],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T | None:
        """Tell those that are busy, or follow this event for one of these models."""
        if not models:
            listeners = self._of_all.get(event) or self._listeners_to(event)
        else:
            listeners = self._of_busy[event]
            for model in models:
                listeners = (
                    listeners | model.listeners[event] if listeners else model.listeners[event]
                )
        first: T | None = None
        for detector, method in listeners.items():
            try:
                answer = None if detector.switched_off else method(*args)
            except Exception as error:
                detector.switch_off(error)
            else:
                first = answer if first is None else first
        return first

    def _listeners_to(self, event: Event) -> Listeners:
        if event not in self._of_all:
            name = event.__name__
            having = (each for each in self._all if getattr(type(each), name, event) is not event)
            self._of_all[event] = {each: getattr(each, name) for each in having}
        return self._of_all[event]

    def model_added(self, model: AuditedModel) -> None:
        self._due[model] = {}
        model.listeners = {event: {} for event in EVERY_STEP}
        for detector in self._all:
            self._follow(model.listeners, detector, detector.follows)

    def model_removed(self, model: AuditedModel) -> None:
        self.tell(Detector.model_removed, model)
        self._due.pop(model, None)
        for detector in self._all:
            self._follow(model.listeners, detector, ())

    def rest(self, detector: Detector, model: AuditedModel, rounds: float) -> None:
        if rounds >= 1 and (due := self._due.get(model)) is not None:
            if detector not in due:
                self._follow(model.listeners, detector, detector.follows_at_rest)
            due[detector] = model.round + rounds
            model.next_due = min(due.values())

    def wake(self, detector: Detector, model: AuditedModel) -> None:
        if (due := self._due.get(model)) and due.pop(detector, None) is not None:
            self._follow(model.listeners, detector, detector.follows)
            model.next_due = min(due.values(), default=math.inf)

    def wake_due(self, model: AuditedModel) -> None:
        for detector, due in list(self._due.get(model, {}).items()):
            if due <= model.round:
                self.wake(detector, model)

    def wake_all(self, model: AuditedModel) -> None:
        for detector in list(self._due.get(model, ())):
            self.wake(detector, model)

    def set_busy(self, detector: Detector, busy: bool) -> None:
        if busy != (detector in self.busy):
            self.busy ^= {detector}
            self._follow(self._of_busy, detector, EVERY_STEP if busy else ())

    def _follow(
        self, table: dict[Event, Listeners], detector: Detector, events: Container[Event]
    ) -> None:
        for event, listeners in table.items():
            if (event in events) != (detector in listeners):
                if method := (self._of_all.get(event) or self._listeners_to(event)).get(detector):
                    table[event] = changed = listeners.copy()
                    if changed.pop(detector, None) is None:
                        changed[detector] = method
                    self.followers[event] += len(changed) - len(listeners)
