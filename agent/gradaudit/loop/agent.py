"""The agent of one process: its parts, and the beginning and end of each model's audit."""

import dataclasses
import functools
from collections.abc import Set

from gradaudit import torch_internals
from gradaudit.detectors import DETECTORS
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Detector
from gradaudit.detectors.base.dispatch import Detectors
from gradaudit.detectors.base.findings import Findings
from gradaudit.guard import guard
from gradaudit.hooks.events import combined
from gradaudit.hooks.route import ROUTE
from gradaudit.loop.backward import Backwards
from gradaudit.loop.calls import Calls
from gradaudit.loop.clipping import Clips
from gradaudit.loop.deep_audits import DeepAudits
from gradaudit.loop.discovery import Discovery
from gradaudit.loop.ending import end_job
from gradaudit.loop.forward import Forwards
from gradaudit.loop.graphs import Graphs
from gradaudit.loop.parts import Parts
from gradaudit.loop.training_thread import TrainingThread
from gradaudit.loop.updates import Updates
from gradaudit.loop.verdicts import Verdicts
from gradaudit.model.audited import AuditedModel
from gradaudit.model.backend import Backend
from gradaudit.model.keys import ModelKeys
from gradaudit.model.registry import Models
from gradaudit.notebook import is_notebook
from gradaudit.options import Options
from gradaudit.policy import Policy
from gradaudit.record.phases import BEFORE_MODEL
from gradaudit.record.recorder import Recorder
from gradaudit.report.link import Link

# The options that cannot change once a run has begun.
_FIXED = frozenset({"auditor", "name", "run_id", "dir", "stall_seconds"})


class Agent:
    def __init__(self, options: Options, link: Link, keys: ModelKeys) -> None:
        self.models = Models()
        self.link = link
        self.recorder = recorder = Recorder(self.models)
        self._keys = keys
        context = Context(options, link, Findings(link), self.models, recorder, recorder.log)
        self._context = context
        self._detectors = detectors = Detectors(DETECTORS, context)
        self._policy = Policy(context)
        self._deep = DeepAudits(context, detectors)
        context.memory_ran_out, context.audit_soon = self._deep.put_off, self._deep.audit_soon
        context.end_job = functools.partial(end_job, link, self.close, options.diagnose_seconds)
        self._thread = TrainingThread(self._follow_in_this_thread)
        self.verdicts = Verdicts(context, detectors, self._policy)
        self.discovery = Discovery(context, self._thread, self.verdicts, self.add, self.remove)
        parts = Parts(
            context,
            detectors,
            self._policy,
            self._deep,
            self._thread,
            self.discovery,
            self.verdicts,
        )
        forwards, backwards = Forwards(parts), Backwards(parts)
        calls = Calls(parts, forwards)
        self._updates = Updates(parts, backwards)
        others = Clips(parts, backwards), Graphs(parts)
        self.receiver = combined(forwards, calls, backwards, self._updates, *others)
        ROUTE.want_nothing()
        self._thread.begin(calls.operation)

    def add(self, backend: Backend) -> AuditedModel:
        self.discovery.remove_dropped()
        if is_notebook():
            self.start_afresh()
        names = backend.compared_parameters()
        compared = [n for n in names if not self._context.options.ignores("replica_drift", n)]
        model = AuditedModel(backend, functools.partial(self._keys.describe, backend), compared)
        self._detectors.model_added(model)
        self.models.add(model)
        if backend.meets_peers_when_built:
            self.link.follow(model.progress, backend.device)
        self.discovery.model_added(model)
        self.begin()
        return model

    def begin(self) -> None:
        """Training may begin, so what the script computes from now on may feed it."""
        log = self.recorder.log
        if not log.phase.name and torch_internals.has(torch_internals.REPLAY):
            log.begin_phase(BEFORE_MODEL, self.models)
        ROUTE.enter(ROUTE.inside)

    def _follow_in_this_thread(self) -> None:
        self.recorder.open = None
        for model in self.models:
            if model.rounds:
                self.link.follow(model.progress, model.backend.device)

    def remove(self, model: AuditedModel) -> None:
        guard(self.verdicts.settle_in_time)
        self.verdicts.clipped = None
        self._detectors.model_removed(model)
        self.models.remove(model)
        guard(model.close)
        self._policy.forget(model)
        self._deep.forget(model)
        self.recorder.forget(model)
        self.discovery.model_removed(model)

    def start_afresh(self) -> None:
        """A notebook's cell is run again, and its user wants to be told of each fault again."""
        self._context.findings.start_afresh()
        self._deep.start_afresh()

    def adopt(self, options: Options, named: Set[str]) -> None:
        self.verdicts.settle()
        changes = {name: getattr(options, name) for name in named - _FIXED}
        self._context.options = dataclasses.replace(self._context.options, **changes)
        self._policy.options_changed()

    def abandon(self) -> None:
        """In a forked child: stop intercepting, and touch nothing of the parent's."""
        self.discovery.abandon()
        ROUTE.inside = 0
        self._thread.end()

    def close(self) -> None:
        guard(self.verdicts.settle_in_time)
        guard(self._deep.end)
        guard(self._updates.other_threads.close)
        self._detectors.tell(Detector.before_exit)
        guard(self.discovery.set_automatic, False)
        for model in self.models:
            guard(self.remove, model)
        self.discovery.abandon()
        guard(self._thread.end)
        self.link.close()
