"""The agent of one process: its parts, and the beginning and end of each model's audit."""

import dataclasses
import functools
from collections.abc import Set

from gradaudit.detectors import DETECTORS
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Detector
from gradaudit.detectors.base.dispatch import Detectors
from gradaudit.detectors.base.findings import Findings
from gradaudit.guard import guard
from gradaudit.hooks.events import combined
from gradaudit.loop.backward import Backwards
from gradaudit.loop.calls import Calls
from gradaudit.loop.deep_audits import DeepAudits
from gradaudit.loop.discovery import Discovery
from gradaudit.loop.forward import Forwards
from gradaudit.loop.listening import Listening
from gradaudit.loop.parts import Parts
from gradaudit.loop.updates import Updates
from gradaudit.model.audited import AuditedModel
from gradaudit.model.backend import Backend
from gradaudit.model.keys import ModelKeys
from gradaudit.model.registry import Models
from gradaudit.options import Options
from gradaudit.policy import Policy
from gradaudit.record.recorder import Recorder
from gradaudit.record.trail import BEFORE_MODEL
from gradaudit.report.link import Link

# The options that cannot change once a run has begun.
_FIXED = frozenset({"auditor", "name", "run_id", "dir", "stall_seconds"})


class Agent:
    def __init__(self, options: Options, link: Link, keys: ModelKeys) -> None:
        self.models = Models()
        self.link = link
        self.recorder = Recorder(self.models)
        self._keys = keys
        self._context = Context(options, self.link, Findings(self.link), self.models, self.recorder)
        self._detectors = Detectors(DETECTORS, self._context)
        self._policy = Policy(self._context)
        self._deep = DeepAudits(self._context, self._detectors)
        self.listening = Listening(self.recorder, self._deep)
        self.discovery = Discovery(self._context, self.listening, self.add, self.remove)
        parts = Parts(
            self._context, self._detectors, self._policy, self._deep, self.listening, self.discovery
        )
        forwards, backwards = Forwards(parts), Backwards(parts)
        calls = Calls(parts, forwards)
        self.listening.tell_operations_to(calls.operation)
        self.receiver = combined(forwards, calls, backwards, Updates(parts, backwards))

    def add(self, backend: Backend) -> AuditedModel:
        self.discovery.remove_dropped()
        names = backend.compared_parameters()
        compared = [n for n in names if not self._context.options.ignores("replica_drift", n)]
        model = AuditedModel(backend, functools.partial(self._keys.describe, backend), compared)
        self.models.add(model)
        if backend.meets_peers_when_built:
            self.link.follow(model.progress, backend.device)
        self.discovery.models_changed()
        self.begin()
        return model

    def begin(self) -> None:
        """Training may begin, so what the script computes from now on may feed it."""
        if not self.recorder.trail.stretch.name and self.recorder.open is None:
            self.recorder.begin_stretch(BEFORE_MODEL, self.models)
        self.listening.refresh()

    def remove(self, model: AuditedModel) -> None:
        self._detectors.tell(Detector.model_removed, model)
        self.models.remove(model)
        guard(model.close)
        self._policy.forget(model)
        self._deep.forget(model)
        self.recorder.forget(model)
        self.discovery.models_changed()

    def start_afresh(self) -> None:
        """A notebook's cell is run again, and its user wants to hear of each fault again."""
        self._context.findings.start_afresh()
        self._deep.start_afresh()

    def adopt(self, options: Options, named: Set[str]) -> None:
        changes = {name: getattr(options, name) for name in named - _FIXED}
        self._context.options = dataclasses.replace(self._context.options, **changes)

    def abandon(self) -> None:
        """In a forked child: stop listening, and touch nothing of the parent's."""
        self.listening.close()
        self.discovery.abandon()

    def close(self) -> None:
        guard(self._deep.end)
        guard(self.listening.close)
        self._detectors.tell(Detector.before_exit)
        guard(self.discovery.set_automatic, False)
        for model in list(self.models):
            guard(self.remove, model)
        self.link.close()
