"""Training that cannot change the model, or one of its layers, for many steps in a row."""

from collections.abc import Sequence

from torch import Tensor

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Backward, Detector
from gradaudit.detectors.not_learning.cleared import ClearedGradients
from gradaudit.detectors.not_learning.dead_layers import DeadLayers
from gradaudit.detectors.not_learning.rates import Rate
from gradaudit.detectors.not_learning.spans import KIND, SUSTAINED, Span
from gradaudit.detectors.not_learning.zero_gradient import ZeroGradient
from gradaudit.model.audited import AuditedModel
from gradaudit.model.registry import AuditedOptimizer

# The rounds between two looks. A prime meets each backward of an accumulation in turn.
_GAP = 29
_OPTIMIZERS = 8


class _Watch:
    def __init__(self, detector: Detector, model: AuditedModel) -> None:
        self.next_look = model.round + 1
        self.cleared = ClearedGradients(detector.context, model)
        self.zero = ZeroGradient(detector.context, model)
        self.dead = DeadLayers(detector.context, model, detector.guarded)
        # Of its latest optimizers, which may be gone by the model's end.
        self.rates: list[Rate] = []

    def spans(self) -> list[Span]:
        """Of several, the first explains the others."""
        rates = (each.span for each in self.rates)
        return list(filter(None, (self.cleared.span, *rates, self.dead.span, self.zero.span)))


class NotLearning(Detector):
    """It wakes for one step in so many, and stays awake only while something is in doubt."""

    follows = (
        Detector.before_measurement,
        Detector.gradients_cleared,
        Detector.before_update,
        Detector.after_update,
    )

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._watches: dict[AuditedModel, _Watch] = {}
        # Those whose activations are watched in backward.
        self._probed: dict[AuditedModel, DeadLayers] = {}

    def before_measurement(self, models: Sequence[AuditedModel], loss: Tensor | None) -> None:
        for model in models:
            if (watch := self._watches.get(model)) is None:
                if self.context.options.ignores(KIND):
                    self.rest(model)
                    continue
                watch = self._watches[model] = _Watch(self, model)
            if watch.dead.suspects:
                watch.dead.before_measurement()
            if model.round >= watch.next_look:
                watch.next_look = model.round + _GAP
                watch.zero.look(may_report=not watch.dead.suspects)
                watch.dead.look()
            if watch.dead.suspects or self._probed:
                self._probe(model, watch.dead)
            if not self._is_in_doubt(model, watch):
                self.rest(model, watch.next_look - model.round)

    def _is_in_doubt(self, model: AuditedModel, watch: _Watch) -> bool:
        if watch.dead.suspects or (not model.updates.count and model.rounds < SUSTAINED):
            return True
        for each in watch.rates:
            if each.span is not None and each.span.length < SUSTAINED:
                return True
        if watch.cleared.span is not None and watch.cleared.span.length < SUSTAINED:
            return True
        return not model.rounds

    def _probe(self, model: AuditedModel, dead: DeadLayers) -> None:
        if dead.suspects:
            self._probed[model] = dead
        else:
            self._probed.pop(model, None)
        self.set_busy(bool(self._probed))

    def before_backward(self, backward: Backward) -> None:
        for model, dead in self._probed.items():
            if model in self.context.recorder.log.unreduced:
                dead.before_backward(backward.roots)

    def gradients_cleared(self, model: AuditedModel) -> None:
        if (watch := self._watches.get(model)) is not None:
            watch.cleared.note_cleared()

    def before_update(self, update: AuditedOptimizer) -> None:
        for model in update.models:
            if (watch := self._watches.get(model)) is not None:
                watch.cleared.before_update(update)

    def after_update(self, update: AuditedOptimizer) -> None:
        for model in update.models[:1]:
            if (watch := self._watches.get(model)) is not None:
                if (rate := update.notes.get(KIND)) is None or rate not in watch.rates:
                    rate = update.notes[KIND] = Rate(self.context, model)
                    watch.rates = [*watch.rates[-_OPTIMIZERS:], rate]
                rate.after_update(update)

    def model_removed(self, model: AuditedModel) -> None:
        if (watch := self._watches.pop(model, None)) is not None:
            model.readings.flush(model.backend.device)
            watch.dead.remove_hooks()
            watch.dead.suspects.clear()
            self._probe(model, watch.dead)
            watch.zero.catch_up()
            for span in watch.spans():
                span.close()
