"""Each layer's history, for `gradaudit layers`, for onsets, and to see an overflow coming."""

import functools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from operator import not_

import torch
from torch import Tensor

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Detector
from gradaudit.detectors.layer_history.limits import Limits
from gradaudit.detectors.layer_history.onset import find_onset
from gradaudit.detectors.layer_history.outputs import Outputs
from gradaudit.detectors.layer_history.sampling import Plan, Sample, layers_of
from gradaudit.detectors.layer_history.series import MEASURES, Series
from gradaudit.model.audited import AuditedModel, MeasuredStep
from gradaudit.model.registry import AuditedOptimizer
from gradaudit.sites import printable
from gradaudit.torch_internals.compiler import has_compiled
from gradaudit.torch_internals.modes import autocast_now
from gradaudit_protos.v1.ingest_pb2 import ROLE_RECEIVED, Finding, Onset

_KINDS = ("nonfinite", "gradient_spike")
# Samples lie a sixteenth of the run so far apart, within these bounds.
_SHORTEST_GAP, _LONGEST_GAP = 8, 128
# A sample's cost grows with the tensors, so a model of many has wider bounds.
_STEPS_PER_TENSOR = (0.25, 4)
_SENT_EVERY_SECONDS = 30.0


@dataclass(slots=True)
class _History:
    layers: list[list[Tensor]]
    series: Series
    limits: Limits
    # The step of the next sample. None is due while one is on its way to the host.
    due: float = 0
    plan: Plan | None = None
    # For the coming sample.
    outputs: Outputs | None = None
    sample: Sample | None = None
    sent: float = 0.0
    # The latest sample's step when the onset was last looked for, and the answer.
    onset: tuple[int, Onset | None] = (-1, None)


class LayerHistories(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._histories: dict[AuditedModel, _History] = {}
        self._listening: list[Outputs] = []
        self.findings.annotators.append(lambda finding: self.guarded(self._annotate, finding))

    def before_forward(self, model: AuditedModel) -> None:
        history = self._histories.get(model)
        if history is None or history.sample is not None or model.step < history.due:
            return
        limits = history.limits
        limits.in_half |= torch.half in autocast_now().values() or model.progress.loss_scale > 0
        # A hook would make compiled code compile again.
        if (limits.in_half or limits.pace) and self._speaks_for(model) and not has_compiled():
            history.outputs = history.outputs or Outputs(model.network, history.series.layers)
            history.outputs.listen(self.guarded)
            self._listening.append(history.outputs)

    def after_forward(self, model: AuditedModel) -> None:
        if self._listening:
            self._stop_listening()

    def forward_failed(self, model: AuditedModel, error: BaseException) -> None:
        self._stop_listening()

    def switch_off(self, error: Exception) -> None:
        super().switch_off(error)
        self._stop_listening()

    def _stop_listening(self) -> None:
        while self._listening:
            self._listening.pop().stop()

    def before_measurement(self, models: Sequence[AuditedModel], loss: Tensor | None) -> None:
        for model in models:
            history, step = self._histories.get(model) or self._begin(model), model.backend.step
            sample = history.sample
            # Several reductions may come before one update.
            if sample and step - sample.step >= (1 if sample.updated else _SHORTEST_GAP):
                self._close_sample(model, history)
            if history.sample is None and step >= history.due:
                if history.plan is None or not history.plan.still_holds():
                    history.plan = Plan(history.layers)
                history.sample = Sample(history.plan, step, model.backend.device)
                history.sample.keep_outputs(history.outputs.seen if history.outputs else ())
            history.outputs = None
            if history.sample is not None and history.sample.step == step:
                history.sample.after_backward(loss)

    def after_backward(self, step: MeasuredStep) -> None:
        history = self._histories.get(step.model)
        if history is not None and (sample := history.sample) and sample.step == step.number:
            sample.loss_scale = step.measured.loss_scale or math.nan
            if not step.healthy:
                history.sample = None

    def before_update(self, update: AuditedOptimizer) -> None:
        for sample in self._samples(update):
            sample.before_update()
            rate = update.optimizer.param_groups[0].get("lr")
            sample.rate = rate if isinstance(rate, int | float) else sample.rate

    def after_update(self, update: AuditedOptimizer) -> None:
        for sample in self._samples(update):
            sample.after_update()

    def model_converted(self, model: AuditedModel) -> None:
        if (history := self._histories.get(model)) is not None:
            history.plan = history.sample = None

    def model_removed(self, model: AuditedModel) -> None:
        if (history := self._histories.pop(model, None)) is not None:
            self._close_sample(model, history)
            model.readings.flush(model.backend.device)
            self._send(model, history)

    def _samples(self, update: AuditedOptimizer) -> list[Sample]:
        histories = map(self._histories.get, update.models)
        return [each.sample for each in histories if each and each.sample]

    def _begin(self, model: AuditedModel) -> _History:
        layers = layers_of(model.network)
        series = Series([printable(name) for name in layers])
        tensors = list(layers.values())
        history = self._histories[model] = _History(tensors, series, Limits(series, tensors))
        return history

    def _close_sample(self, model: AuditedModel, history: _History) -> None:
        sample, history.sample = history.sample, None
        if sample is not None:
            history.due = math.inf
            arrived = functools.partial(self.guarded, self._add, model, history, sample)
            sample.send(model.readings, arrived)

    def _add(self, model: AuditedModel, history: _History, sample: Sample) -> None:
        limits, near = history.limits, {each.module for each in history.limits.near}
        history.series.add(sample.step, numbers := sample.numbers())
        model.idle_layers = list(compress(history.layers, map(not_, numbers[:: len(MEASURES)])))
        limits.judge(sample.outputs())
        least, most = (int(len(model.network.parameters) * x) for x in _STEPS_PER_TENSOR)
        gap = max(int(min(sample.step // 16, limits.longest_gap())), _SHORTEST_GAP, least)
        history.due = sample.step + min(gap, max(_LONGEST_GAP, most))
        self.rest(model, history.due - model.backend.step - 1)
        changed = near != {each.module for each in limits.near}
        if changed or time.monotonic() - history.sent > _SENT_EVERY_SECONDS:
            self._send(model, history)

    def _speaks_for(self, model: AuditedModel) -> bool:
        """One replica speaks for all."""
        ranks = model.backend.ranks
        return len(ranks) == 1 or self.context.reporter.rank.rank == ranks[0]

    def _send(self, model: AuditedModel, history: _History) -> None:
        history.sent = time.monotonic()
        if history.series.steps and self._speaks_for(model):
            message = history.series.message()
            message.near_limit.extend(history.limits.near)
            model.progress.layers.append(message)

    def _annotate(self, finding: Finding) -> None:
        if finding.kind not in _KINDS or finding.role == ROLE_RECEIVED or finding.revision:
            return
        for model, history in self._histories.items():
            if model.key == finding.model and history.series.steps:
                if history.onset[0] != history.series.steps[-1]:
                    onset = find_onset(history.series, finding.step)
                    history.onset = (history.series.steps[-1], onset)
                if history.onset[1] is not None:
                    finding.onset.CopyFrom(history.onset[1])
