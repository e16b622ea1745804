"""Steps that are captured as a CUDA graph. No Python code runs as one is replayed, so the norms of
its gradients are captured with it."""

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

from gradaudit.hooks.events import Reaction
from gradaudit.hooks.route import HIDDEN, ROUTE
from gradaudit.loop.parts import Handlers, Parts
from gradaudit.measure.measurement import Scan
from gradaudit.model.audited import AuditedModel
from gradaudit.notices import decline
from gradaudit.record.phases import BEFORE_MODEL
from gradaudit.tensors import graph, nested


@dataclass(slots=True)
class _Captured:
    # Each replay writes these norms anew.
    scans: dict[AuditedModel, list[Scan]] = field(default_factory=dict)
    updated: set[AuditedModel] = field(default_factory=set)


class Graphs(Handlers):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._graphs: weakref.WeakKeyDictionary[Any, _Captured] = weakref.WeakKeyDictionary()
        self._capturing = _Captured()

    def capture_begins(self, args: Any, kwargs: Any) -> None:
        """Nothing can be read from the device until it ends."""
        if ROUTE.is_current() and not ROUTE.inside:
            self._verdicts.settle()
            self._deep.end()
            self._capturing = self._graphs[args[0]] = _Captured()

    def captured_backward(self, args: Any, kwargs: Any) -> Reaction:
        roots = nested.find(args[0] if args else kwargs.get("tensors"))
        owners = map(
            self._models.by_parameter.get, map(id, graph.leaves_of(graph.nodes_behind(roots)))
        )
        reached = {model: None for each in owners for model in each or ()}
        if not reached:
            decline("a backward in a CUDA graph reaches no model that has trained before")
        return functools.partial(self._scan, list(reached))

    def _scan(self, models: list[AuditedModel], _result: Any, error: BaseException | None) -> None:
        for model in () if error else models:
            if model.backend.wrapper_name or not model.backend.may_be_judged_late:
                decline("steps that replay a CUDA graph are audited only in a single process")
            else:
                self._capturing.scans[model] = model.backend.take_scans()

    def captured_update(self, optimizer: Any) -> None:
        self._capturing.updated.update(self._models.optimizer(optimizer).models)

    def graph_replayed(self, args: Any, kwargs: Any) -> Reaction:
        captured = self._graphs.get(args[0])
        if captured is None or not captured.scans or not ROUTE.is_current():
            return None
        ROUTE.enter(ROUTE.inside | HIDDEN)
        return functools.partial(self._measure, captured)

    def _measure(self, captured: _Captured, _result: Any, error: BaseException | None) -> None:
        self._verdicts.settle()
        models = [each for each in captured.scans if each in self._models and error is None]
        for model in models:
            model.backend.scans = list(captured.scans[model])
            model.backend.in_graph = True
            model.backend.updates_in_backward = model in captured.updated
        self._verdicts.measure(models, None, may_be_late=True)
        self._verdicts.start_measuring()
        if self._records:
            self._log.begin_phase(BEFORE_MODEL, models)
