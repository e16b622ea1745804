"""What happens on a step whose gradients or weights are not finite.

Every rank of a group sees the same reduced gradient, so each comes to the same decisions alone:
whether a new fault begins, and whether to skip or stop.
"""

import math
import weakref
from dataclasses import dataclass, field

import torch

from gradaudit import policy as actions
from gradaudit.capsule import saving
from gradaudit.detecting.context import Context, name_parameters
from gradaudit.detecting.steps import loss_was_bad, step_behind_gradient
from gradaudit.detecting.token_bucket import TokenBucket
from gradaudit.detectors.nonfinite.weights import bad_weights_finding
from gradaudit.guard import guard
from gradaudit.host.barrier import StoreBarrier
from gradaudit.host.deadline import Deadline, termination_deferred
from gradaudit.origins import search
from gradaudit.origins.search import Diagnosis, Step
from gradaudit.values import is_finite
from gradaudit.watch.measurement import Measurement
from gradaudit.watch.model import AuditedModel, Trouble, Update
from gradaudit_protos.v1.ingest_pb2 import ROLE_ORIGIN, ROLE_RECEIVED, ROLE_SUSPECT, Finding

# After this many faulty steps in a row, further ones are counted and not diagnosed.
_DIAGNOSED_IN_A_ROW = 3
_CAPSULES_PER_FAULT = 2


@dataclass(slots=True)
class _History:
    allowance: TokenBucket = field(default_factory=lambda: TokenBucket(32, rounds_per_token=100))
    finding: Finding | None = None
    overflows: Finding | None = None
    faulty_in_a_row: int = 0
    poisoned: bool = False
    # Its gradients are not finite because another model is poisoned.
    follows_another: bool = False
    last_clean: Update | None = None


class NonFinite:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._histories: weakref.WeakKeyDictionary[AuditedModel, _History] = (
            weakref.WeakKeyDictionary()
        )

    @property
    def poisoned(self) -> bool:
        return any(history.poisoned for history in self._histories.values())

    def check(self, model: AuditedModel, reading: Measurement) -> bool:
        """Return whether the step was healthy. Raises `TrainingStopped` if the job is to end."""
        history = self._histories.get(model) or self._histories.setdefault(model, _History())
        if math.isfinite(reading.reduced_norm + reading.weights_norm) and not reading.suspects:
            model.finiteness.note_finite()
            return self._healthy(model, history)
        earlier = next((each for each in self._histories.values() if each.poisoned), None)
        if earlier is not None and self._context.options.on_nonfinite == "report":
            if earlier.finding is not None:
                self._context.count_again(earlier.finding, model)
            history.follows_another = earlier is not history
            return False
        trouble, bad_weights = _look_closely(model, reading)
        if not any(trouble) and not (reading.suspects and reading.certain):
            return self._healthy(model, history)
        with termination_deferred():
            self._faulty(model, history, reading, trouble, bad_weights)
        return False

    def _healthy(self, model: AuditedModel, history: _History) -> bool:
        if history.finding is not None:
            self._set_poisoned(history, False)
        history.faulty_in_a_row, history.poisoned, history.follows_another = 0, False, False
        history.last_clean = model.last_update
        if model.dropping:
            actions.drop_step(self._context, model, scaled=False)
        return True

    def _faulty(
        self,
        model: AuditedModel,
        history: _History,
        reading: Measurement,
        trouble: Trouble,
        bad_weights: list[str],
    ) -> None:
        scale = reading.loss_scale
        # Below 1 a scaler no longer undoes its own work: the scale has collapsed.
        excused = scale is not None and scale >= 1 and not trouble.weights
        follows = history.faulty_in_a_row > 0 and history.finding is not None
        if not trouble.weights and not history.faulty_in_a_row:
            history.last_clean = model.last_update
        collapsed = scale is not None and not excused
        if follows and (trouble.weights or history.faulty_in_a_row >= _DIAGNOSED_IN_A_ROW):
            new = False
        else:
            new = history.allowance.take(model.pulse.round) or trouble.weights
            new |= collapsed and not follows
        real, fatal = not excused or follows, trouble.weights
        if new:
            real, fatal = self._new_fault(model, history, reading, trouble, bad_weights, excused)
        elif real and history.finding is not None:
            self._context.count_again(history.finding, model)
        if trouble.weights and history.finding is not None:
            self._set_poisoned(history, True)
        history.poisoned = trouble.weights
        history.faulty_in_a_row = history.faulty_in_a_row + 1 if real else 0
        if not real:
            self._count_overflow(model, history, reading)
        if scale is not None:
            model.skipped_updates += 1
        if real and (any(trouble) or fatal) and not model.pulse.bypassed:
            actions.act(
                self._context, model, history.finding, fatal=fatal, scaled=scale is not None
            )

    def _new_fault(
        self,
        model: AuditedModel,
        history: _History,
        reading: Measurement,
        trouble: Trouble,
        bad_weights: list[str],
        excused: bool,
    ) -> tuple[bool, bool]:
        """Return whether some rank has a real fault, and whether its weights are bad already."""
        context, pulse = self._context, model.pulse
        shared = any(trouble) and not pulse.bypassed
        key = f"{context.reporter.rank.attempt_id}/{pulse.model.key}/{pulse.round}"
        barrier = StoreBarrier(key, pulse.model.group_size if shared else 1)
        replays = bool(reading.suspects) and not trouble.weights
        if bad_weights:
            after_update = not math.isfinite(reading.weights_norm)
            finding = bad_weights_finding(
                context, model, bad_weights, seen_after_update=after_update
            )
        else:
            finding = _gradient_finding(context, model, reading, replays)
        _add_last_clean(finding, history.last_clean, model)
        finding.evidence.action = context.options.on_nonfinite
        real = not excused or (replays and loss_was_bad(context.recorder.tape.entries))
        if real:
            history.finding = finding
            context.reporter.publish(finding)
            context.reporter.wait_until_spooled()
        weights = None if trouble.weights else model.gather_weights(wanted=replays)
        if busy := replays or bool(bad_weights):
            barrier.arrive(diagnosing=True)
        if replays:
            real = (
                bool(guard(self._diagnose, model, history, finding, weights, real, barrier)) or real
            )
            if real and finding.diagnosing:
                finding.diagnosing = False
                context.reporter.publish(finding)
        if real and context.options.on_nonfinite != "report":
            context.reporter.wait_until_stored()
        if not busy:
            barrier.arrive(diagnosing=False)
        else:
            barrier.add("real", real)
            barrier.add("fatal", bool(bad_weights) or finding.cause.phase == "weights")
            barrier.done()
        barrier.wait(context.options.diagnose_seconds)
        if not real and barrier.add("real", 0):
            real, history.finding = True, finding
            finding.role, finding.diagnosing = ROLE_RECEIVED, False
            finding.evidence.ClearField("local_max")
            context.reporter.publish(finding)
        return real, trouble.weights or bool(barrier.add("fatal", 0))

    def _diagnose(
        self,
        model: AuditedModel,
        history: _History,
        finding: Finding,
        weights: dict[int, torch.Tensor] | None,
        real: bool,
        barrier: StoreBarrier,
    ) -> bool:
        """Return whether the fault is real. Under a scaler, a finite replay says that it is not."""
        context = self._context
        deadline = Deadline(context.options.diagnose_seconds)
        step = step_behind_gradient(context, model, weights, history.faulty_in_a_row > 0)
        if isinstance(step, Step):
            diagnosis = search.diagnose(step, deadline, judge_clean=real)
        else:
            diagnosis = Diagnosis(notes=[step])
        if not real and diagnosis.origin is None:
            return False
        search.write_into(finding, diagnosis)
        self.doubt_weights_phase(finding)
        if diagnosis.origin is not None or diagnosis.verdict == "compiled_only":
            finding.role = ROLE_ORIGIN
        elif diagnosis.met_collective or _synchronizes(model):
            finding.role = ROLE_SUSPECT
        if 0 < finding.evidence.loss_scale < 1:
            finding.summary = f"the loss scale collapsed: {finding.summary}"
        history.finding = finding
        is_origin = finding.role == ROLE_ORIGIN
        if isinstance(step, Step) and is_origin and barrier.add("capsules") <= _CAPSULES_PER_FAULT:
            saving.publish_with_capsule(context, finding, step, diagnosis, deadline)
        else:
            context.reporter.publish(finding)
        context.reporter.wait_until_spooled()
        return True

    def _count_overflow(self, model: AuditedModel, history: _History, reading: Measurement) -> None:
        if history.overflows is not None:
            self._context.count_again(history.overflows, model)
        elif not self._context.options.ignores("scaler_overflow"):
            finding = history.overflows = self._context.new_finding(
                model, "scaler_overflow", "info"
            )
            finding.role = ROLE_RECEIVED
            finding.summary = (
                "gradients overflowed at the loss scale, and the scaler skipped the step"
            )
            finding.evidence.loss_scale = reading.loss_scale or 0
            self._context.reporter.publish(finding)

    def doubt_weights_phase(self, finding: Finding) -> None:
        """A buffer that began finite was spoilt in some earlier step, which is not on record."""
        began = (model.began_nonfinite or () for model in self._context.models.values())
        if finding.cause.phase == "weights" and not any(
            finding.cause.tensor in each for each in began
        ):
            finding.cause.ClearField("phase")
            finding.evidence.why = "It was finite when training began, so an earlier step wrote it."
            finding.evidence.fix = "Check the code that updates this tensor."

    def finding_without_backward(self, model: AuditedModel) -> Finding:
        finding = self._context.new_finding(model, "nonfinite", "error")
        finding.evidence.weights_poisoned = False
        _add_last_clean(finding, model.last_update, model)
        return finding

    def finding_for_weights(self, model: AuditedModel) -> Finding | None:
        """Look at the weights now, where no backward will."""
        history = self._histories.setdefault(model, _History())
        after_update = not all(map(is_finite, model.finiteness.pending_scans()))
        if not (names := model.finiteness.bad_names()):
            return None
        finding = bad_weights_finding(self._context, model, names, seen_after_update=after_update)
        _add_last_clean(finding, history.last_clean, model)
        if not model.sharded:  # Only there do the peers see the same.
            history.finding, history.poisoned, history.faulty_in_a_row = finding, True, 1
        return finding

    def after_update(self, model: AuditedModel) -> None:
        history = self._histories.get(model)
        if history is None:
            return
        if not model.dropping and not history.faulty_in_a_row:
            model.skipped_in_a_row = 0
        model.dropping = False
        if history.faulty_in_a_row and not history.poisoned and not model.sharded:
            history.poisoned = bool(model.finiteness.bad_names())
            self._set_poisoned(history, history.poisoned)

    def last_look(self, model: AuditedModel) -> None:
        """No further backward will show what the last update did."""
        history = self._histories.get(model)
        if history is not None and not history.poisoned and not history.follows_another:
            written = not all(map(is_finite, model.finiteness.pending_scans()))
            if history.faulty_in_a_row and (written or not model.sharded):
                self._set_poisoned(history, written and bool(model.finiteness.bad_names()))
            elif written and (finding := self.finding_for_weights(model)):
                self._context.reporter.publish(finding)
        self._histories.pop(model, None)

    def _set_poisoned(self, history: _History, poisoned: bool) -> None:
        finding = history.finding
        if finding is None or finding.evidence.weights_poisoned:
            return
        if poisoned or not finding.evidence.HasField("weights_poisoned"):
            finding.evidence.weights_poisoned = poisoned
            self._context.reporter.publish(finding)


def _look_closely(model: AuditedModel, reading: Measurement) -> tuple[Trouble, list[str]]:
    """A norm can overflow on finite values, so only the tensors themselves can tell."""
    bad_weights = model.finiteness.bad_names()
    gradient = not math.isfinite(reading.reduced_norm) and bool(model.bad_gradients())
    if not model.sharded:
        return Trouble(gradient, bool(bad_weights)), bad_weights
    if math.isfinite(reading.reduced_norm):
        return Trouble(False, False), []
    trouble = model.agree(Trouble(gradient or math.isnan(reading.local_norm), bool(bad_weights)))
    return trouble, bad_weights


def _gradient_finding(
    context: Context, model: AuditedModel, reading: Measurement, born_here: bool
) -> Finding:
    finding = context.new_finding(model, "nonfinite", "error")
    if reading.loss_scale is not None:
        finding.evidence.loss_scale = reading.loss_scale
    if born_here:
        suspects = [model.names[id(each)] for each in reading.suspects if id(each) in model.names]
        name_parameters(finding, model.bad_gradients(reading.suspects) or suspects)
        finding.summary = "the gradient was not finite before it was reduced"
        finding.diagnosing, finding.verdict = True, "inconclusive"
        if not reading.certain:  # Its norm is infinite, as that of huge finite values is too.
            finding.role = ROLE_SUSPECT
        return finding
    name_parameters(finding, model.bad_gradients())
    finding.role = ROLE_RECEIVED
    finding.summary = "the reduced gradient is not finite"
    if not reading.suspects:
        finding.evidence.local_max = reading.local_max
        if (dtype := model.wire_dtype()) is not None:
            # The hook casts before it divides.
            finding.evidence.share_overflows = not is_finite(
                torch.tensor(reading.local_max).to(dtype)
            )
    return finding


def _add_last_clean(finding: Finding, update: Update | None, model: AuditedModel) -> None:
    if update is None or update.step < 0:
        return
    finding.evidence.last_clean_step, finding.evidence.last_clean_time = update.step, update.time
    if finding.HasField("global_step") and finding.global_step > 0 and model.updates:
        finding.evidence.last_clean_global_step = finding.global_step - 1


def _synchronizes(model: AuditedModel) -> bool:
    return any(isinstance(module, torch.nn.SyncBatchNorm) for module in model.root.modules())
