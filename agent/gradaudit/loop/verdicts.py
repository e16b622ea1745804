"""When a measurement is judged: at the end of its backward, or late, so that no device waits.

On an accelerator the numbers are on their way to the host when backward returns. Under `report`
the step goes on, and they are judged as soon as they are seen to have arrived. At the latest that
is before the next backward, by when the update and the next forward are queued behind them. A
replay needs the weights from before the update, so those are copied, or else the update waits.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Detector, Fault
from gradaudit.detectors.base.dispatch import Detectors
from gradaudit.guard import guard
from gradaudit.hooks.route import ROUTE
from gradaudit.loop.asserts import Asserts, Suspended
from gradaudit.measure import transfer
from gradaudit.measure.measurement import Measurement
from gradaudit.model.audited import AuditedModel, Clock, MeasuredStep
from gradaudit.model.registry import AuditedOptimizer
from gradaudit.notices import decline
from gradaudit.policy import Policy
from gradaudit.record.log import StepRecord

# A copy of the weights that is larger than this, and than this share of the job's peak memory, is
# not kept through the next forward. The update that is queued behind its verdict is then long too.
_KEPT_BYTES, _KEPT_SHARE = 64 << 20, 1 / 32
_POLL_SECONDS = 0.002


@dataclass(slots=True)
class _Pending:
    """A backward whose verdict is still to come."""

    models: Sequence[AuditedModel]
    record: StepRecord
    loss_scale: Tensor | None
    loss: Tensor | None
    # The counters of those models, and of any other from before its update.
    clocks: dict[AuditedModel, Clock]
    # The script may drop its model as it ends.
    modules: list[Any]
    # Empty while it is left to the script's clipping to compute the norms.
    measurements: list[Measurement | None] = field(default_factory=list)
    weights: dict[AuditedOptimizer, Callable[[], dict[int, Tensor]]] = field(default_factory=dict)
    due_at_forward: bool = False
    # Those of its own step. Later ones may not have run yet.
    asserts: Sequence[Suspended] = ()
    _merged: dict[int, Tensor] = field(default_factory=dict)

    def earlier_weights(self) -> dict[int, Tensor]:
        """Where optimizers share a parameter, the first one's copy is the earliest."""
        for copy in () if self._merged else reversed(self.weights.values()):
            self._merged |= copy()
        return self._merged


class Verdicts:
    def __init__(self, context: Context, detectors: Detectors, policy: Policy) -> None:
        self._context, self._detectors, self._policy = context, detectors, policy
        self.pending: _Pending | None = None
        self._being_judged: Sequence[AuditedModel] = ()
        # The model whose whole gradient the script clipped right after its latest backward.
        self.clipped: AuditedModel | None = None
        self._peak_bytes = 0
        self.asserts = Asserts(lambda *told: detectors.tell(Detector.assert_tripped, *told))

    def measure(
        self,
        models: Sequence[AuditedModel],
        loss_scale: Tensor | None,
        loss: Tensor | None = None,
        roots: Sequence[Tensor] = (),
        *,
        may_be_late: bool = False,
    ) -> None:
        if self.pending is not None:
            self.settle()
        self._context.backwards += 1
        for model in models:
            if model.round == model.first_round:
                guard(self._context.link.follow, model.progress, model.backend.device)
            may_be_late = may_be_late and model.measured_modest and self._can_wait(model)
        if self._detectors.followers[Detector.before_measurement]:
            self._detectors.tell_about(models, Detector.before_measurement, models, loss)
        if may_be_late and models:
            self._put_off(models, loss_scale, loss)
            return
        judged = []
        for model in models:
            step = None
            try:
                step = model.read(model.start_measurement(model.round, loss_scale, loss))
                if step is not None:
                    judged.append((step, self._tell(step)))
            finally:
                self._finish_round(model, step, judged=True)
        # Each model's round has ended before the policy can stop the job or drop a gradient.
        for step, fault in judged:
            if self._policy.engaged or not step.healthy:
                guard(self._policy.after_backward, step, fault, roots)
        if self._detectors.busy:
            self._detectors.tell(Detector.verdicts_given)
        if self.asserts.waiting:
            self.asserts.settle()

    def _tell(self, step: MeasuredStep) -> Fault | None:
        """A step that is not finite is news to every detector, even one that rests."""
        concerned = (step.model,) if step.healthy else None
        return self._detectors.tell_about(concerned, Detector.after_backward, step)

    def _finish_round(self, model: AuditedModel, step: MeasuredStep | None, judged: bool) -> None:
        try:
            if judged:
                model.note_verdict(step)
        finally:
            model.finish_round()
            if model.round >= model.next_due:
                self._detectors.wake_due(model)

    def _can_wait(self, model: AuditedModel) -> bool:
        """Only a model that was healthy so far, and whose updates are seen as they begin."""
        backend = model.backend
        if backend.device.type not in transfer.ASYNCHRONOUS or self._policy.engaged:
            return False
        if backend.in_graph:
            return model.measured_healthy
        seen = model.updates.last is not None and not model.updates.last.by_the_script
        ordinary = backend.may_be_judged_late and not (
            backend.updates_in_backward or model.network.has_torchscript
        )
        return seen and ordinary and model.measured_healthy and model.finiteness.are_finite()

    def _put_off(
        self, models: Sequence[AuditedModel], loss_scale: Tensor | None, loss: Tensor | None
    ) -> None:
        record, clocks, modules = self._context.recorder.log.copy(), {}, list[Any]()
        for model in models:
            clocks[model] = model.clock()
            modules += (model.backend.wrapper(), model.network.roots)
        self.pending = _Pending(models, record, loss_scale, loss, clocks, modules)
        if self.asserts.waiting:
            self.pending.asserts = self.asserts.take()
        clipped, self.clipped = self.clipped, None
        if loss_scale is not None or len(models) > 1 or clipped is not models[0]:
            self.start_measuring()
        for model in models:
            self._finish_round(model, None, judged=False)

    def start_measuring(self) -> None:
        """The gradients may be about to change, so their norms cannot be left to clipping."""
        if (pending := self.pending) is not None and not pending.measurements:
            for model in pending.models:
                number, scale = pending.clocks[model][1], pending.loss_scale
                pending.measurements.append(model.start_measurement(number, scale, pending.loss))

    def note_clipping(self, gradients: Sequence[Tensor], norms: Sequence[Tensor]) -> None:
        """The script has computed these norms, and has yet to change the gradients."""
        if (pending := self.pending) is not None:
            backend = (model := pending.models[0]).backend
            if len(pending.models) == 1 and model.network.has_just(gradients):
                self.clipped, backend.clipping_norms = model, norms
            try:
                self.start_measuring()
            finally:
                backend.clipping_norms = None

    def poll(self) -> None:
        """Give the verdict if that takes no wait."""
        if (pending := self.pending) is not None:
            if not pending.measurements:
                self.start_measuring()
            for each in pending.measurements:
                if each is not None and not each.transfer.has_arrived():
                    return
            self.settle()

    def before_forward(self) -> None:
        if self.pending is not None and (self.pending.due_at_forward or not ROUTE.wants_context):
            self.settle()
        self.poll()

    def before_update(self, update: AuditedOptimizer) -> None:
        self.poll()
        if (pending := self.pending) is None or update in pending.weights:
            return
        if update.is_the_scripts_own or (weights := update.weights.copy()) is None:
            self.settle()
            return
        pending.weights[update] = weights
        for model in update.models:
            if model not in pending.clocks:
                pending.clocks[model] = model.clock()
        if (size := update.weights.nbytes) > _KEPT_BYTES:
            if update.count.bit_count() <= 1 or not self._peak_bytes:
                self._peak_bytes = transfer.peak_memory(pending.models[0].backend.device)
            pending.due_at_forward |= size > _KEPT_SHARE * self._peak_bytes

    def settle(self) -> None:
        """Give the verdict that is pending, if need be after a wait."""
        if (pending := self.pending) is None:
            return
        if not pending.measurements:
            self.start_measuring()
        self.pending, context, judged = None, self._context, []
        try:
            self._being_judged, context.record = list(pending.clocks), pending.record
            for model, clock in pending.clocks.items():
                model.go_back_to(clock)
                model.backend.earlier_weights = pending.earlier_weights
            for model, measurement in zip(pending.models, pending.measurements, strict=True):
                if (step := model.read(measurement)) is not None:
                    judged.append((step, self._tell(step)))
                model.note_verdict(step)
            if self._detectors.busy:
                self._detectors.tell(Detector.verdicts_given)
        finally:
            self.return_to_present()
        for step, fault in judged:
            if not step.healthy:
                updated = [each for each in pending.weights if step.model in each.models]
                guard(self._policy.after_backward, step, fault, ())
                for update in updated[:1]:
                    step.model.updates.dropped += not self._policy.after_update(step.model)
                    self._policy.update_ended(update)
                    self._detectors.tell(Detector.update_came_first, step.model)
        if pending.asserts:
            self.asserts.judge(pending.asserts)

    def return_to_present(self) -> None:
        for model in self._being_judged:
            model.return_to_present()
        self._being_judged, self._context.record = (), self._context.recorder.log

    def settle_in_time(self) -> None:
        """For when the job is ending. A device may never finish, if a peer has gone."""
        deadline = time.monotonic() + self._context.options.diagnose_seconds
        try:
            self.poll()
            while self.pending is not None and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                self.poll()
            if self.pending is None:
                self.asserts.settle()
        except RuntimeError:  # The device has failed.
            pass
        if self.pending is not None:
            self.pending = None
            decline("the device never finished the last backward, so that step is not audited")
