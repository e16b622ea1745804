"""An optimizer whose parameters get gradients, and whose `step()` is never called."""

import functools
import sys
from dataclasses import dataclass, field
from itertools import chain, compress

from torch import Tensor

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Detector
from gradaudit.detectors.not_learning.spans import KIND, SUSTAINED, Reason, Span
from gradaudit.hooks import built, live
from gradaudit.model.audited import AuditedModel
from gradaudit.model.registry import AuditedOptimizer
from gradaudit.record.entries import ExternalTensor
from gradaudit.sites import Place
from gradaudit.tensors.checksums import checksum

_FIRST_LOOK = 16
# Gradients that are cleared so often are not being accumulated.
_DISCARDS = 3
# Nobody accumulates this many backwards.
_LONGEST_ACCUMULATION = 4096
_COMPARED = 4


@dataclass(slots=True)
class _Wait:
    span: Span
    # The ids of the parameters that some optimizer has stepped.
    stepped: set[int] = field(default_factory=set)
    # The model's round at its latest forward, and the span's length at its latest `zero_grad`.
    round: int = 0
    cleared_at: int = 0
    discards: int = 0
    # Some of the parameters that wait, and their checksums at the first look.
    waiting: list[Tensor] = field(default_factory=list)
    checksums: list[bytes] | None = None
    unmoved: bool = False


class NeverStepped(Detector):
    """It rests for good once each of a model's optimizers has stepped."""

    follows = (Detector.after_forward, Detector.gradients_cleared, Detector.after_update)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._waits: dict[AuditedModel, _Wait | None] = {}

    def after_forward(self, model: AuditedModel) -> None:
        if model not in self._waits:
            span = Span(self.context, model, model.step, from_the_start=True)
            # One that has been trained may now be explained, or its weights' importance measured.
            fresh = not (model.step or model.updates.count or self.context.options.ignores(KIND))
            self._waits[model] = _Wait(span, round=model.round) if fresh else None
        if (wait := self._waits[model]) is None:
            self.rest(model)
        elif wait.round != model.round or model.backend.accumulating:
            wait.round = model.round
            if not self._is_training(model):
                if model.rounds >= SUSTAINED and not wait.span.length:
                    self._end(model)
                return
            wait.span.length += 1
            if wait.span.length >= _FIRST_LOOK and wait.span.length.bit_count() == 1:
                self._look(model, wait)

    def _is_training(self, model: AuditedModel) -> bool:
        """A backward for saliency or for an attack is after the gradient of an input."""
        calls = (each for each in self.context.recorder.log.entries[-1:] if model in each.models)
        inputs = (slot for each in calls for slot in each.inputs if type(slot) is ExternalTensor)
        of_inputs = any(x.requires_grad and not (x.is_weight or x.has_history) for x in inputs)
        return not of_inputs and all(root.training for root in model.network.roots)

    def gradients_cleared(self, model: AuditedModel) -> None:
        if (wait := self._waits.get(model)) is not None:
            wait.discards += wait.span.length > wait.cleared_at
            wait.cleared_at = wait.span.length

    def after_update(self, update: AuditedOptimizer) -> None:
        for model, parameters in update.shares:
            if (wait := self._waits.get(model)) is None:
                self._end(model)
                continue
            wait.stepped.update(map(id, parameters))
            if wait.stepped.issuperset(map(id, wait.waiting or model.all_parameters)):
                self._end(model)

    def model_removed(self, model: AuditedModel) -> None:
        model.readings.flush(model.backend.device)
        wait = self._waits.pop(model, None)
        # A job that fails may do so in the middle of its first accumulation.
        if wait is not None and wait.unmoved and getattr(sys, "last_value", None) is None:
            if wait.discards >= _DISCARDS or wait.span.length >= SUSTAINED:
                wait.span.report()

    def _look(self, model: AuditedModel, wait: _Wait) -> None:
        reached = chain.from_iterable(compress(model.parts, model.part_norms))
        due = set(map(id, reached if model.rounds else model.all_parameters)) - wait.stepped
        for optimizer in live.optimizers():
            if waiting := [each for each in live.parameters_of(optimizer) if id(each) in due]:
                break
        else:
            self._end(model)
            return
        wait.waiting = wait.waiting or waiting[-_COMPARED:]
        line, discarded = built.of(optimizer).line, wait.discards >= _DISCARDS
        wait.span.reason = Reason(
            "the optimizer is never stepped",
            "Its parameters get gradients, which "
            + ("are cleared again" if discarded else "only add up")
            + " with no update in between. No weight has changed.",
            "Call this optimizer's `step()` after backward. Under accumulation, check that its"
            " condition can hold: an epoch may have fewer batches than one update needs.",
            Place((line,) if line else ()),
        )
        sure = wait.span.length >= (SUSTAINED if discarded else _LONGEST_ACCUMULATION)
        sums = [checksum(model.backend.own_part(each)) for each in wait.waiting]
        model.readings.ask(sums, functools.partial(self.guarded, self._compare, model, wait, sure))
        if sure and not model.rounds:  # Under `no_sync`, no measurement will bring them.
            model.readings.flush(model.backend.device)

    def _compare(self, model: AuditedModel, wait: _Wait, sure: bool, read: list[bytes]) -> None:
        """Weights may be updated unseen: by hand, in compiled code or in another thread."""
        if self._waits.get(model) is not wait:
            return
        if wait.checksums is None:
            wait.checksums = read
        elif read != wait.checksums:
            self._end(model)
        else:
            wait.unmoved = True
            if sure:
                wait.span.report()

    def _end(self, model: AuditedModel) -> None:
        if (wait := self._waits.get(model)) is not None:
            wait.span.end()
        self._waits[model] = None
        self.rest(model)
