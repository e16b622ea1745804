"""Whether a step that is not finite begins a fault, or only shows the effect of an earlier one.

Every rank of a group sees the same reduced gradient, so each comes to the same decision alone.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from gradaudit.capsule import saving
from gradaudit.deadline import diagnosing
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Fault
from gradaudit.detectors.base.token_bucket import TokenBucket
from gradaudit.detectors.nonfinite.diagnosing import Diagnoser
from gradaudit.detectors.nonfinite.late_values import bad_gradient_finding
from gradaudit.detectors.nonfinite.weights import bad_weights_finding
from gradaudit.detectors.nonfinite.wording import add_last_clean
from gradaudit.guard import guard
from gradaudit.model.audited import AuditedModel, MeasuredStep
from gradaudit.record.entries import ExternalTensor, needed_for
from gradaudit.tensors.values import is_finite
from gradaudit_protos.v1.ingest_pb2 import ROLE_RECEIVED, Finding

# After this many faulty steps in a row, further ones are counted and not diagnosed.
_DIAGNOSED_IN_A_ROW = 3


@dataclass(slots=True)
class _History:
    allowance: TokenBucket = field(default_factory=lambda: TokenBucket(32, rounds_per_token=100))
    finding: Finding | None = None
    overflows: Finding | None = None
    faulty_in_a_row: int = 0
    poisoned: bool = False
    # The poisoned model that makes this one's gradients non-finite.
    follows: "_History | None" = None
    # The fault was born after the reduction, perhaps on this rank alone.
    peers_unaware: bool = False
    # The step of the latest backward and what it came to, if that was not finite.
    latest: tuple[int, Fault] | None = None


class Faults:
    def __init__(
        self, context: Context, diagnoser: Diagnoser, follow: Callable[[AuditedModel], None]
    ) -> None:
        """`follow` is called with each model that has a fault, whose next events then matter."""
        self._context, self._follow = context, follow
        self._diagnoser = diagnoser
        self._histories: dict[AuditedModel, _History] = defaultdict(_History)
        # With no wrapper around them all, one backward's fault is one finding for all its models.
        self._of_backward: tuple[int, Fault] | None = None

    def is_poisoned(self, model: AuditedModel) -> bool:
        history = self._histories.get(model)
        return history is not None and (history.poisoned or history.follows is not None)

    def is_faulty(self, model: AuditedModel) -> bool:
        """Whether its latest step has a finding already."""
        history = self._histories.get(model)
        return self.is_poisoned(model) or (history is not None and history.faulty_in_a_row > 0)

    def note_cleared(self, model: AuditedModel) -> None:
        if model in self._histories:
            self._histories[model].latest = None

    def note_healthy(self, model: AuditedModel) -> None:
        history = self._histories[model]
        if history.finding is not None:
            self._set_poisoned(history, False)
            if history.poisoned:  # The script has gone back to a checkpoint.
                history.finding.resolved = True
                self._context.findings.publish(history.finding)
        history.faulty_in_a_row, history.poisoned, history.peers_unaware = 0, False, False
        history.follows = history.latest = None

    def judge(self, step: MeasuredStep) -> Fault | None:
        model, history = step.model, self._histories[step.model]
        self._follow(model)
        if self._context.options.on_nonfinite == "report" and (cause := self._poison_behind(model)):
            if cause.finding is not None:
                self._context.findings.count_again(cause.finding, model)
            history.follows = None if cause is history else cause
            if history.peers_unaware:  # To them this step is a new fault.
                history.peers_unaware = False
                self._diagnoser.let_peers_go_on(step)
            return None
        if history.latest and history.latest[0] == step.number and not step.not_finite.weights:
            return history.latest[1]  # The gradient has accumulated since, and still holds it.
        with diagnosing():
            fault = self._judge_anew(step, history)
        history.latest = (step.number, fault)
        if step.not_finite.weights and history.finding is not None:
            self._set_poisoned(history, True)
        history.poisoned = step.not_finite.weights
        history.faulty_in_a_row = history.faulty_in_a_row + 1 if fault.real else 0
        if not fault.real and step.scaler_may_explain:
            self._count_overflow(step, history)
        return fault

    def _judge_anew(self, step: MeasuredStep, history: _History) -> Fault:
        model, weights = step.model, step.not_finite.weights
        follows = history.faulty_in_a_row > 0 and history.finding is not None
        if not weights and not history.faulty_in_a_row:
            model.last_clean = model.updates.last
        if self._of_backward and self._of_backward[0] == self._context.backwards and not weights:
            history.finding = self._of_backward[1].finding or history.finding
            return self._of_backward[1]
        if follows and (weights or history.faulty_in_a_row >= _DIAGNOSED_IN_A_ROW):
            new = False
        else:
            collapsed = step.measured.loss_scale is not None and not step.scaler_may_explain
            new = history.allowance.take(model.round) or weights or (collapsed and not follows)
        if new:
            fault = self._diagnoser.new_fault(step, model.last_clean, history.faulty_in_a_row > 0)
            history.finding = fault.finding or history.finding
        else:
            fault = Fault(not step.scaler_may_explain or follows, weights, history.finding)
            if fault.real and history.finding is not None:
                self._context.findings.count_again(history.finding, model)
        if not model.backend.wrapper_name or model.network.path:
            self._of_backward = (self._context.backwards, fault)
        return fault

    def _poison_behind(self, model: AuditedModel) -> _History | None:
        """The history of a poisoned model that explains this one's step, which may be its own."""
        own = self._histories[model]
        if own.poisoned or own.follows is not None:
            return own.follows or own
        for other, history in self._histories.items():
            if self.is_poisoned(other) and self._draws_on(model, other):
                return history.follows or history
        return None

    def _draws_on(self, model: AuditedModel, other: AuditedModel) -> bool:
        if not model.network.names.keys().isdisjoint(other.network.names):
            return True
        entries = needed_for(entries := self._context.record.entries, entries[-1:])
        if any(other in entry.models for entry in entries):
            return True
        # It may have run off the record, as a teacher does under `no_grad`.
        slots = (slot for entry in entries for slot in entry.inputs)
        handed = (s.value for s in slots if isinstance(s, ExternalTensor) and not s.is_weight)
        return other.called_at >= model.reduced_at and not all(map(is_finite, handed))

    def _count_overflow(self, step: MeasuredStep, history: _History) -> None:
        findings = self._context.findings
        if history.overflows is not None:
            findings.count_again(history.overflows, step.model)
        elif not self._context.options.ignores("scaler_overflow"):
            finding = history.overflows = findings.new("scaler_overflow", step.model)
            finding.role = ROLE_RECEIVED
            finding.summary = (
                "gradients overflowed at the loss scale, and the scaler skipped the step"
            )
            finding.evidence.loss_scale = step.measured.loss_scale or 0
            findings.publish(finding)

    def born_late(self, model: AuditedModel, names: list[str], *, in_weights: bool) -> Fault:
        """No reduction follows, so peers need not have the value, and do not wait for this rank."""
        context, history = self._context, self._histories[model]
        self._follow(model)
        if model.backend.reduces_later and history.faulty_in_a_row and history.finding is not None:
            return Fault(True, False, history.finding)
        if history.follows is not None:
            return Fault(True, False, history.follows.finding)
        if history.finding is not None and not history.allowance.take(model.round):
            context.findings.count_again(history.finding, model)
            return Fault(True, False, history.finding)
        with diagnosing():
            if in_weights:
                finding = bad_weights_finding(
                    context, model, names, seen_after_update=True, felt=False
                )
                finding.evidence.ClearField("weights_poisoned")
            else:
                finding = bad_gradient_finding(context, model, names)
            add_last_clean(finding, model.last_clean, model)
            finding.evidence.action = context.options.on_nonfinite
            context.findings.publish_safely(finding)
            guard(saving.publish_if_born_late, context, finding, model)
        history.finding, history.faulty_in_a_row, history.peers_unaware = finding, 1, True
        return Fault(True, False, finding)

    def finding_for_weights(self, model: AuditedModel, *, felt: bool = True) -> Finding | None:
        """Look at the weights now, where no backward will."""
        history = self._histories[model]
        after_update = not all(map(is_finite, model.finiteness.scans.values()))
        if not (names := model.finiteness.bad_names()):
            return None
        self._follow(model)
        finding = bad_weights_finding(
            self._context, model, names, seen_after_update=after_update, felt=felt
        )
        add_last_clean(finding, model.last_clean, model)
        guard(saving.publish_if_born_late, self._context, finding, model)
        if model.backend.holds_whole_model:  # Only there do the peers see the same.
            history.finding, history.poisoned, history.faulty_in_a_row = finding, True, 1
        return finding

    def after_update(self, model: AuditedModel) -> None:
        history = self._histories[model]
        if history.faulty_in_a_row and not history.poisoned and model.backend.holds_whole_model:
            history.poisoned = bool(model.finiteness.bad_names())
            self._set_poisoned(history, history.poisoned)

    def last_look(self, model: AuditedModel) -> None:
        """No further backward will show what the last update did."""
        if model in self._histories and not self.is_poisoned(model):
            history = self._histories[model]
            written = not all(map(is_finite, model.finiteness.scans.values()))
            unscanned = model.finiteness.update_was_harmless or history.faulty_in_a_row > 0
            written = written or (unscanned and model.finiteness.has_nan())
            if history.faulty_in_a_row and (written or model.backend.holds_whole_model):
                self._set_poisoned(history, written and bool(model.finiteness.bad_names()))
            elif written and (finding := self.finding_for_weights(model, felt=False)):
                self._context.findings.publish(finding)
        self._histories.pop(model, None)

    def _set_poisoned(self, history: _History, poisoned: bool) -> None:
        finding = history.finding
        if finding is None or finding.evidence.weights_poisoned:
            return
        if poisoned or not finding.evidence.HasField("weights_poisoned"):
            finding.evidence.weights_poisoned = poisoned
            self._context.findings.publish(finding)
