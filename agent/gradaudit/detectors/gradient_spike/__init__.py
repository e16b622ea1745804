"""A gradient norm that leaves the run's own spread. The auditor compares it with the peers'."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from gradaudit.detecting.context import Context
from gradaudit.detecting.detector import Backward, Detector, Fault, OptimizerStep
from gradaudit.detecting.token_bucket import TokenBucket
from gradaudit.detectors.gradient_spike.diagnosing import Diagnoser
from gradaudit.detectors.gradient_spike.ordinary import OrdinarySteps, code_path
from gradaudit.detectors.gradient_spike.recurrence import Recurrence, Spike
from gradaudit.detectors.gradient_spike.spread import Spread
from gradaudit.detectors.gradient_spike.updates import UpdateLog
from gradaudit.guard import guard
from gradaudit.watch.model import AuditedModel, MeasuredStep
from gradaudit.watch.tape import BACKWARD, Entry, needed_for
from gradaudit_protos.v1.ingest_pb2 import Finding

# Ordinary steps are noted ever more rarely, down to this. A prime meets every task in turn.
_LONGEST_GAP = 61


@dataclass(slots=True)
class _History:
    spread: Spread = field(default_factory=Spread)
    ordinary: OrdinarySteps = field(default_factory=OrdinarySteps)
    updates: UpdateLog = field(default_factory=UpdateLog)
    recurrence: Recurrence = field(default_factory=Recurrence)
    allowance: TokenBucket = field(default_factory=lambda: TokenBucket(10, rounds_per_token=100))
    # The step under way, and its largest norm so far. With no wrapper it may have many backwards.
    step: int | None = None
    peak: float = 0.0
    spiked: bool = False
    next_noted: int = 0
    finding: Finding | None = None


class GradientSpike(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._histories: dict[AuditedModel, _History] = defaultdict(_History)
        self._diagnoser = Diagnoser(context)
        self._unexplained: list[tuple[AuditedModel, Finding]] = []

    def after_backward(self, step: MeasuredStep) -> Fault | None:
        history, norm = self._histories[step.model], step.norm
        if not step.healthy or not math.isfinite(norm):
            return None
        if step.number != history.step:
            if history.step is not None and not history.spiked:
                history.spread.add(history.peak)
            history.step, history.peak, history.spiked = step.number, 0.0, False
        history.peak = max(history.peak, norm)
        if history.spiked:
            return None
        if history.spread.is_spike(norm):
            return self._judge(step, history)
        if (rounds := step.model.rounds) >= history.next_noted:
            history.next_noted = rounds + min(_LONGEST_GAP, 1 + rounds // 4)
            if entries := self._latest_backward():
                history.ordinary.note(entries)
        return None

    def backward_ended(self, backward: Backward) -> None:
        self._explain()

    def before_update(self, update: OptimizerStep) -> None:
        self._explain()
        for model, _ in update.models:
            self._histories[model].updates.before(update.optimizer)

    def after_update(self, update: OptimizerStep) -> None:
        for model, _ in update.models:
            self._histories[model].updates.after(update.optimizer, model)

    def model_removed(self, model: AuditedModel) -> None:
        self._histories.pop(model, None)

    def _latest_backward(self) -> list[Entry]:
        entries = self.context.recorder.tape.entries
        return needed_for(entries, entries[-1:]) if entries and entries[-1].kind == BACKWARD else []

    def _judge(self, step: MeasuredStep, history: _History) -> Fault | None:
        entries, spread, model = self._latest_backward(), history.spread, step.model
        if self.context.options.ignores("gradient_spike"):
            return None
        if not spread.is_spike(step.norm / history.ordinary.size_factor(entries)):
            return None
        if history.recurrence.level_has_moved(step.number):
            return None
        history.spiked, usual, last = True, spread.level(), history.finding
        # Unless that step was dropped, its update explains this one.
        effect = history.recurrence.follows(step.number) and last and last.evidence.action != "skip"
        if effect or not history.allowance.take(model.round):
            if last is not None:
                self.findings.count_again(last, model)
            history.recurrence.spikes.append(Spike(step.number, step.norm, usual, last))
            return Fault(True, False, last)
        finding = history.finding = self.findings.new("gradient_spike", model, step.number)
        finding.summary = f"the gradient norm is {step.norm / usual:,.0f} times its recent median"
        finding.evidence.norm, finding.evidence.usual_norm = step.norm, usual
        finding.evidence.action = "report"
        own_path = None if history.ordinary.knows(entries) else code_path(entries)
        history.recurrence.spikes.append(Spike(step.number, step.norm, usual, finding, own_path))
        self._unexplained.append((model, finding))
        return Fault(True, False, finding)

    def _explain(self) -> None:
        """Only now, so that no peer has had to wait for the policy's decision."""
        while self._unexplained:
            model, finding = self._unexplained.pop(0)
            history = self._histories[model]
            guard(self._diagnoser.explain, finding, model, history.ordinary, history.updates)
            task = history.recurrence.task()
            for spike in task:
                history.spread.allow(spike.norm)
                self._take_back(spike.finding)
            self.findings.publish(finding)

    def _take_back(self, finding: Finding | None) -> None:
        if finding and finding.severity != "info" and finding.evidence.action != "skip":
            finding.severity = "info"
            finding.evidence.notes.append("Steps like it recur, so they are taken to be by design.")
            self.findings.publish(finding)
