"""`--on-nonfinite` and `--on-spike`. Every rank of a group comes to the same decision."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Fault
from gradaudit.guard import guard, log
from gradaudit.hooks import live
from gradaudit.model.audited import AuditedModel, MeasuredStep
from gradaudit.model.registry import AuditedOptimizer
from gradaudit.policy.spikes import SpikeVote
from gradaudit.policy.undo import BeforeUpdate
from gradaudit.ranks.barrier import StoreBarrier
from gradaudit.stopping import TrainingStopped
from gradaudit.tensors import graph
from gradaudit.tensors.values import is_finite
from gradaudit.torch_internals.tensors import local_part

Diagnose = Callable[[], Fault | None]


@dataclass(slots=True)
class _Skips:
    # A non-finite gradient of the coming update was dropped, so the rest must go too.
    dropping: bool = False
    # The scaler will skip the coming update by itself.
    left_to_scaler: bool = False
    in_a_row: int = 0
    # What the latest backward and the latest update came to.
    healthy: bool = True
    applied: bool = True
    # What puts the buffers back as they were before the step's first forward.
    buffers: list[Callable[[], None]] | None = None
    # The coming update is dropped only as it begins, since a scaler must find gradients.
    spiked: bool = False
    vote: SpikeVote = field(default_factory=SpikeVote)

    def restore_buffers(self) -> None:
        for restore in self.buffers or ():
            restore()


class Policy:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._skips: dict[AuditedModel, _Skips] = defaultdict(_Skips)
        self._before_update: BeforeUpdate | None = None
        # Those of the backward that is being judged.
        self._roots: Sequence[Tensor] = ()
        self.options_changed()

    def options_changed(self) -> None:
        options = self._context.options
        self._acts = options.on_nonfinite != "report" or options.on_spike != "report"
        # Only then does a healthy step concern it: it acts, or a scaler has a step to leave out.
        self.engaged = self._acts or bool(self._skips)

    def before_forward(self, model: AuditedModel) -> None:
        if self._acts and self._skips[model].buffers is None:
            states = map(self._context.recorder.states.buffers, model.network.roots)
            self._skips[model].buffers = [each.checkpoint() for each in states]

    def after_backward(
        self, step: MeasuredStep, fault: Fault | None, roots: Sequence[Tensor]
    ) -> None:
        """Raises `TrainingStopped` if the job is to end. It needs no detector to have answered."""
        self.engaged, self._roots = True, roots
        try:
            self._judge(step, fault)
        finally:
            self._roots = ()

    def _judge(self, step: MeasuredStep, fault: Fault | None) -> None:
        model, skips = step.model, self._skips[step.model]
        scaled = step.measured.loss_scale is not None
        skips.healthy = step.healthy
        if step.healthy:
            if skips.dropping:
                self._drop_gradients(model)
            elif self._context.options.on_spike == "skip":
                skips.spiked |= skips.vote.drops(step, fault, self._context.reporter.rank)
            return
        fault = fault or Fault(not step.scaler_may_explain, step.not_finite.weights)
        counted, skips.left_to_scaler = skips.dropping or skips.left_to_scaler, scaled
        if model.backend.reduces_later and not (scaled or fault.fatal):
            # The script's reduction needs the gradients, and brings the value to the peers.
            if fault.real and live.optimized_ids().isdisjoint(model.network.names):
                self._act(model, step.number, fault, scaled=False, counted=counted, alone=True)
            return
        shared = (any(step.not_finite) or fault.fatal) and not model.backend.peers.bypassed
        if fault.real and (shared or self._updated_alone(step)):
            self._act(model, step.number, fault, scaled=scaled, counted=counted)

    def _updated_alone(self, step: MeasuredStep) -> bool:
        backend = step.model.backend
        return backend.updates_in_backward and len(backend.ranks) == 1

    def _act(
        self,
        model: AuditedModel,
        step: int,
        fault: Fault,
        *,
        scaled: bool,
        counted: bool,
        alone: bool = False,
    ) -> None:
        options, skips = self._context.options, self._skips[model]
        if options.on_nonfinite == "report":
            return
        skips.in_a_row += not counted
        if scaled:  # A scaler fails if it finds no gradients.
            skips.restore_buffers()
        else:
            self._drop_gradients(model)
        too_late = model.backend.updates_in_backward
        if fault.fatal:
            reason = "the weights are not finite"
        elif too_late:
            reason = "a gradient is not finite, and the optimizer has run inside backward"
        elif options.on_nonfinite == "stop":
            reason = "a gradient is not finite"
        elif alone:
            reason = "a value is not finite on only some ranks, after the gradients were reduced"
        elif skips.in_a_row > options.max_skips:
            reason = f"the gradient is still not finite after {options.max_skips} skipped steps"
        else:
            return
        if fault.finding is not None:
            fault.finding.evidence.action = "stop"
            fault.finding.evidence.weights_poisoned = fault.fatal or too_late
            self._context.findings.publish(fault.finding)
        self._stop(model, step, reason)

    def _drop_gradients(self, model: AuditedModel) -> None:
        self._skips[model].dropping = True
        self._skips[model].restore_buffers()
        if model.backend.drop_update():
            return
        # A loss's own parameters, such as a temperature, had the same backward.
        reached = set(map(id, graph.leaves_of(graph.nodes_behind(self._roots))))
        stepped = (
            each for optimizer in live.optimizers() for each in live.parameters_of(optimizer)
        )
        for each in stepped:
            if id(each) not in self._context.models.by_parameter and each.grad is not None:
                if id(each) in reached or not is_finite(local_part(each.grad)):
                    each.grad = None
        for parameter in model.network.parameters.values():
            parameter.grad = None

    def _stop(self, model: AuditedModel, step: int, reason: str) -> None:
        reporter, launch = self._context.reporter, self._context.link.launch
        reporter.wait_until_stored()
        if launch is not None:
            guard(launch.mark, "stopped")
        elif reporter.rank.rank == 0:
            log.error("gradaudit: stopping the job: %s", reason)
        # The first rank to exit gets the others killed, and each node needs its own mark.
        barrier = StoreBarrier(f"{reporter.rank.attempt_id}/stop", len(model.backend.ranks))
        barrier.arrive(diagnosing=False)
        barrier.wait(0)
        raise TrainingStopped(f"gradaudit stopped the job in step {step}: {reason}")

    def gradients_cleared(self, model: AuditedModel) -> None:
        if (skips := self._skips[model]).dropping:
            skips.dropping, skips.buffers = False, None
        skips.left_to_scaler = skips.spiked = False

    def gradients_made_nonfinite(self, model: AuditedModel, diagnose: Diagnose) -> None:
        """The script has made them non-finite since backward, perhaps on this rank alone."""
        fault, alone = self._meet(model, "gradients", diagnose)
        if self._context.options.on_nonfinite != "report":
            self._act_late(model, fault or Fault(True, False), alone)

    def weights_made_nonfinite(self, model: AuditedModel, diagnose: Diagnose) -> None:
        """An optimizer of the script's own has done so, from finite gradients."""
        fault, alone = self._meet(model, "weights", diagnose)
        if self._context.options.on_nonfinite == "report":
            return
        before = self._before_update
        if before is not None:
            before.restore()
            model.note_update_undone()
        finding = fault.finding if fault else None
        self._act_late(model, Fault(True, before is None, finding), alone)
        self._skips[model].dropping = False

    def _meet(self, model: AuditedModel, where: str, find: Diagnose) -> tuple[Fault | None, bool]:
        """The fault, and whether some peer lacks it. One that is still diagnosing it has it."""
        options, ranks = self._context.options, len(model.backend.ranks)
        if options.on_nonfinite == "report" or ranks == 1:
            return find(), False
        key = f"{self._context.reporter.rank.attempt_id}/{model.key}/{model.round}/{where}"
        barrier = StoreBarrier(key, ranks)
        barrier.arrive(diagnosing=True)
        fault = find()
        barrier.done()
        barrier.wait(options.diagnose_seconds)
        return fault, not barrier.settle(barrier.add("arrived", 0) >= ranks)

    def _act_late(self, model: AuditedModel, fault: Fault, alone: bool) -> None:
        """Peers without the fault have updated already, and skipping would part from them."""
        skips = self._skips[model]
        counted, skips.healthy = skips.dropping, False
        self._act(model, model.measured_step, fault, scaled=False, counted=counted, alone=alone)

    def must_see_gradients(self) -> bool:
        """Whether the coming update can only be kept from the weights before it begins."""
        return self._context.options.on_nonfinite != "report" and self._before_update is None

    def before_update(self, update: AuditedOptimizer) -> None:
        """The update of an optimizer of the script's own may have to be undone."""
        acts = update.is_the_scripts_own and self._context.options.on_nonfinite != "report"
        self._before_update = BeforeUpdate.of(update.optimizer) if acts else None
        for model in update.models:
            self.drop_if_spiked(model)
        if any(self._skips[model].dropping for model in update.models):
            for parameter in live.parameters_of(update.optimizer):
                parameter.grad = None

    def drop_if_spiked(self, model: AuditedModel) -> None:
        """Its update is about to begin."""
        if (skips := self._skips[model]).spiked:
            skips.spiked = False
            self._drop_gradients(model)

    def after_update(self, model: AuditedModel) -> bool:
        """Also after one that a scaler left out. Return whether it changed the weights."""
        skips = self._skips[model]
        applied = not (skips.dropping or skips.left_to_scaler)
        skips.dropping, skips.left_to_scaler, skips.applied = False, False, applied
        return applied

    def update_ended(self, update: AuditedOptimizer) -> None:
        self._before_update = None
        for model in update.models:
            skips = self._skips[model]
            skips.buffers = None
            if skips.healthy and skips.applied:
                skips.in_a_row = 0
            if not self._acts:
                del self._skips[model]
        self.options_changed()

    def forget(self, model: AuditedModel) -> None:
        self._skips.pop(model, None)
        self.options_changed()
