"""A new fault: its origins replay the step, while their peers wait so that none exits first."""

import copy
import math

from torch import nn

from gradaudit.capsule import saving
from gradaudit.deadline import Deadline
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Fault
from gradaudit.detectors.base.steps import loss_was_bad, replaying_together, step_behind_gradient
from gradaudit.detectors.nonfinite import overflow, wording
from gradaudit.detectors.nonfinite.late_values import follows_the_gradients
from gradaudit.detectors.nonfinite.weights import bad_weights_finding
from gradaudit.diagnose.origins import search
from gradaudit.diagnose.origins.search import Diagnosis
from gradaudit.diagnose.origins.step import Step
from gradaudit.diagnose.rows import name_rows
from gradaudit.guard import guard
from gradaudit.measure.measurement import NotFinite
from gradaudit.model.audited import AuditedModel, MeasuredStep
from gradaudit.model.updates import Update
from gradaudit.ranks.barrier import StoreBarrier
from gradaudit.tensors.values import is_finite
from gradaudit.torch_internals.tensors import has_plain_values, local_part
from gradaudit_protos.v1.ingest_pb2 import ROLE_ORIGIN, ROLE_RECEIVED, ROLE_SUSPECT, Finding


class Diagnoser:
    def __init__(self, context: Context) -> None:
        self._context = context
        # Buffers and frozen parameters are not scanned later, so this notes how they began.
        self._began_nonfinite: dict[AuditedModel, set[str]] = {}

    def note_forward(self, model: AuditedModel) -> None:
        if model not in self._began_nonfinite:
            named = model.network.named_tensors().items()
            unscanned = ((n, local_part(t)) for n, t in named if id(t) not in model.network.names)
            self._began_nonfinite[model] = {
                name for name, each in unscanned if has_plain_values(each) and not is_finite(each)
            }

    def forget(self, model: AuditedModel) -> None:
        self._began_nonfinite.pop(model, None)

    def new_fault(self, step: MeasuredStep, last_clean: Update | None, follows: bool) -> Fault:
        """The fault is real if it is so on any rank. With `follows`, the step before was faulty."""
        context, model = self._context, step.model
        overflowed = step.measured.suspects or step.not_finite.gradient
        if model.backend.updates_in_backward and model.measured_healthy and overflowed:
            # The weights were finite when this backward began, so its gradients poisoned them.
            step = copy.copy(step)
            step.bad_weights, step.not_finite = (), NotFinite(gradient=True)
        replays = bool(step.measured.suspects)
        replays |= model.backend.replays_on_every_rank and step.not_finite.gradient
        replays &= not step.not_finite.weights
        real = not (step.scaler_may_explain or _may_have_overflowed(step))
        real |= replays and loss_was_bad(context.record.entries)
        # Ranks that replay together cannot each decide by what they alone have seen.
        replays &= real or model.backend.replay_group is not None or not overflow.is_routine(step)
        finding = self._first_finding(step, last_clean, replays)
        barrier, deadline = self._barrier(step), Deadline(context.options.diagnose_seconds)
        if real:
            context.findings.publish_safely(finding)
        model.backend.ask_for_weights(context.options.diagnose_seconds if replays else 0)
        if busy := replays or bool(step.bad_weights):
            barrier.arrive(diagnosing=True)
            guard(saving.publish_if_born_late, context, finding, model)
        if replays:
            real |= bool(
                guard(self._replay, model, finding, real, follows, barrier, step.scaler_may_explain)
            )
            if real and finding.diagnosing:
                finding.diagnosing = False
                context.findings.publish(finding)
        if real and context.options.on_nonfinite != "report":
            context.reporter.wait_until_stored()
        if busy:
            barrier.add("real", real)
            barrier.add("fatal", bool(step.bad_weights) or finding.cause.phase == "weights")
            barrier.done()
        else:
            barrier.arrive(diagnosing=False)
        barrier.wait(context.options.diagnose_seconds)
        if barrier.add("through a collective", 0) and not barrier.add("named", 0):
            real |= self._look_for_sender(step, finding, follows, replayed=replays)
        if not model.backend.holds_whole_model and barrier.add("shards", 0):
            guard(saving.save_shard, context, model, deadline)
        if not real and barrier.add("real", 0):
            real = True
            finding.role, finding.diagnosing = ROLE_RECEIVED, False
            finding.evidence.ClearField("local_max")
            context.findings.publish(finding)
        fatal = step.not_finite.weights or bool(barrier.add("fatal", 0))
        return Fault(real, fatal, finding if real else None)

    def _look_for_sender(
        self, step: MeasuredStep, finding: Finding, follows: bool, *, replayed: bool
    ) -> bool:
        """A rank whose own gradient is finite may have sent the value, as one with no samples can.

        Return whether this is that rank.
        """
        model, barrier = step.model, self._barrier(step, "/senders")
        replays = not (replayed or step.not_finite.weights) and model.backend.replays_alone()
        barrier.arrive(diagnosing=replays)
        sent = replays and guard(self._replay, model, finding, False, follows, barrier, True)
        if replays:
            barrier.done()
        barrier.wait(self._context.options.diagnose_seconds)
        return bool(sent)

    def let_peers_go_on(self, step: MeasuredStep) -> None:
        self._barrier(step).arrive(diagnosing=False)

    def _first_finding(
        self, step: MeasuredStep, last_clean: Update | None, replays: bool
    ) -> Finding:
        context, model = self._context, step.model
        if step.bad_weights:
            after_update = not math.isfinite(step.measured.weights_norm)
            felt = step.not_finite.gradient
            finding = bad_weights_finding(
                context, model, list(step.bad_weights), seen_after_update=after_update, felt=felt
            )
        else:
            finding = context.findings.new("nonfinite", model)
            wording.describe_gradient(finding, step, born_here=replays)
        wording.add_last_clean(finding, last_clean, model)
        finding.evidence.action = context.options.on_nonfinite
        return finding

    def _barrier(self, step: MeasuredStep, turn: str = "") -> StoreBarrier:
        model = step.model
        shared = any(step.not_finite) and not model.backend.peers.bypassed
        shared &= not model.backend.reduces_later
        return StoreBarrier(self._key(model) + turn, len(model.backend.ranks) if shared else 1)

    def _key(self, model: AuditedModel) -> str:
        return f"{self._context.reporter.rank.attempt_id}/{model.key}/{model.round}"

    def _replay(
        self,
        model: AuditedModel,
        finding: Finding,
        real: bool,
        follows: bool,
        barrier: StoreBarrier,
        scaled: bool,
    ) -> bool:
        """Return whether the fault is real. Under a scaler, a finite replay says that it is not."""
        context = self._context
        deadline = Deadline(context.options.diagnose_seconds)
        step = step_behind_gradient(context, model, follows)
        with replaying_together(context, model, deadline, "nonfinite") as exchange:
            if isinstance(step, Step):
                step.bad_parameters, step.exchange = list(finding.evidence.parameters), exchange
                step.is_error = real
                diagnosis = search.diagnose(step, deadline, judge_clean=real)
            else:
                diagnosis = Diagnosis(notes=[step])
        if not real and diagnosis.origin is None and (diagnosis.clean or scaled):
            return False
        self.write_into(finding, diagnosis, model)
        if isinstance(step, Step) and diagnosis.origin:
            if follows_the_gradients(diagnosis.origin, step):
                finding.cause.phase = "after_backward"
        if model.backend.values_cross_ranks and not (diagnosis.origin and diagnosis.origin.phase):
            finding.role = ROLE_SUSPECT
        elif diagnosis.origin is not None or diagnosis.verdict == "compiled_only":
            finding.role = ROLE_ORIGIN
        elif diagnosis.met_collective or _synchronizes(model):
            finding.role = ROLE_SUSPECT
        if 0 < finding.evidence.loss_scale < 1:
            finding.summary = f"the loss scale collapsed: {finding.summary}"
        is_origin = finding.role == ROLE_ORIGIN
        barrier.add("named", diagnosis.origin is not None)
        barrier.add("through a collective", diagnosis.met_collective)
        if isinstance(step, Step) and is_origin and not finding.evidence.HasField("divergence"):
            guard(name_rows, finding, step, diagnosis, deadline)
        saves = is_origin and barrier.add("capsules") <= saving.CAPSULES_PER_FAULT
        if isinstance(step, Step) and saves:
            saved = (context, finding, step, diagnosis, deadline)
            barrier.add("shards", saving.publish_with_capsule(*saved, peers_save=True))
        else:
            context.findings.publish(finding)
        context.reporter.wait_until_spooled()
        return True

    def write_into(self, finding: Finding, diagnosis: Diagnosis, model: AuditedModel) -> None:
        wording.write_into(finding, diagnosis)
        wording.blame_divergence(finding, model, diagnosis)
        began_so = any(finding.cause.tensor in each for each in self._began_nonfinite.values())
        if finding.cause.phase == "weights" and not began_so:
            finding.cause.ClearField("phase")
            finding.evidence.why = "It was finite when training began, so an earlier step wrote it."
            finding.evidence.fix = "Check the code that updates this tensor."


def _may_have_overflowed(step: MeasuredStep) -> bool:
    """The gradient is gone and only its norm was infinite, as that of huge finite values is too."""
    model, norm = step.model, step.measured.reduced_norm
    unproven = model.is_judged_late and math.isinf(norm) and not step.not_finite.weights
    return unproven and all(is_finite(local_part(each)) for each in model.all_parameters)


def _synchronizes(model: AuditedModel) -> bool:
    synced = (isinstance(module, nn.SyncBatchNorm) for module in model.network.modules())
    return bool(model.backend.wrapper_name) and any(synced)
