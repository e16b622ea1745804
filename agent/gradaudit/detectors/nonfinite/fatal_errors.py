"""A NaN that reaches no gradient, and ends the job all the same: in `Normal`, `multinomial`..."""

import math
import re
import traceback
from collections.abc import Iterator

from torch import Tensor

from gradaudit import sites
from gradaudit.capsule import saving
from gradaudit.deadline import Deadline, diagnosing
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.steps import can_replay_alone, step_of
from gradaudit.detectors.nonfinite import late_values, wording
from gradaudit.detectors.nonfinite.faults import Faults
from gradaudit.diagnose.origins import search
from gradaudit.diagnose.origins.earlier import Provenance
from gradaudit.diagnose.origins.search import Diagnosis
from gradaudit.guard import guard
from gradaudit.hooks.exits import ExitWatch
from gradaudit.model.audited import AuditedModel
from gradaudit.record.entries import needed_for
from gradaudit.record.held_values import is_plain
from gradaudit.sites import Stack, printable
from gradaudit.tensors.values import has_nan, is_finite
from gradaudit.torch_internals.tensors import storage_key
from gradaudit_protos.v1.ingest_pb2 import ROLE_SUSPECT, Finding

_ABOUT_NAN = re.compile(
    r"(\b|is|_)(nans?|infs?|infinit[ey]|finite|invalid values)\b", re.IGNORECASE
)
# A script that catches such errors and goes on pays for this many diagnoses.
_MAX_DIAGNOSES = 4
_INSPECTED_FRAMES = 4
_LATEST_OPERATIONS = 8


def is_about_nan(error: BaseException) -> bool:
    """A bare `assert` says it in its line."""
    if isinstance(error, FloatingPointError) or _ABOUT_NAN.search(str(error)):
        return True
    lines = traceback.extract_tb(error.__traceback__) if isinstance(error, AssertionError) else []
    return bool(lines and _ABOUT_NAN.search(lines[-1].line or ""))


class FatalErrors:
    """It looks when the error is raised, and speaks only once the job has ended on it."""

    def __init__(self, context: Context, faults: Faults) -> None:
        self._context = context
        self._faults = faults
        self._found: Finding | None = None
        self._exits = ExitWatch()
        self._diagnoses = 0

    def error_raised(self, error: BaseException, operands: list[Tensor]) -> None:
        if self._found is not None or self._diagnoses >= _MAX_DIAGNOSES or not is_about_nan(error):
            return
        model = self._latest_model()
        if model is None or any(map(self._faults.is_faulty, self._context.models)):
            return
        self._diagnoses += 1
        with diagnosing():
            if finding := self._faults.finding_for_weights(model):
                self._context.findings.publish_safely(finding)
                return
            self._found = self._diagnose(model, error, operands)
        if self._found is not None and self._exits.is_interactive():
            self._confirm()
        elif self._found is not None:
            self._exits.begin()
            self._context.reporter.publish(self._found, hold_seconds=math.inf)
            self._context.reporter.wait_until_spooled()

    def assert_tripped(self, operand: Tensor, op: str, stack: Stack) -> None:
        model = self._latest_model()
        if model is None or any(map(self._faults.is_faulty, self._context.models)):
            return
        with diagnosing():
            finding = self._faults.finding_for_weights(model)
            finding = finding or self._finding(model, operand, f"an assert of {op}", stack)
        if finding is not None:
            self._context.findings.publish_safely(finding)

    def training_went_on(self) -> None:
        found, self._found = self._found, None
        if found is not None:
            self._exits.end()
            self._context.reporter.withdraw(found)
            saving.discard(self._context, found)

    def before_exit(self, *, explained: bool) -> None:
        """With `explained`, the error that ends the job has its finding already."""
        error = self._exits.uncaught()
        if error is not None and not explained:
            self._diagnoses = 0
            self.error_raised(error, [])
        if (error is not None or self._exits.failed) and not explained:
            self._confirm()
        self.training_went_on()

    def _confirm(self) -> None:
        found, self._found = self._found, None
        self._exits.end()
        if found is not None:
            self._context.findings.publish_safely(found)

    def _latest_model(self) -> AuditedModel | None:
        call = self._context.recorder.log.call_before(math.inf)
        return call[0] if call else next(iter(self._context.models), None)

    def _diagnose(
        self, model: AuditedModel, error: BaseException, operands: list[Tensor]
    ) -> Finding | None:
        tensors = [each for each in (*operands, *self._tensors_near(error)) if is_plain(each)]
        culprit = next(filter(has_nan, tensors), None)
        if culprit is None:
            culprit = next((each for each in tensors if not is_finite(each)), None)
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        stack = sites.current_stack(frames[-1] if frames else None)
        return self._finding(model, culprit, type(error).__name__, stack)

    def _finding(
        self, model: AuditedModel, culprit: Tensor | None, error: str, stack: Stack
    ) -> Finding | None:
        diagnosis = self._diagnosis(model, culprit)
        if diagnosis.origin is None and (culprit is None or not has_nan(culprit)):
            return None  # The error is about something else, and an Inf may be a mask.
        finding = self._context.findings.new("nonfinite", model)
        finding.summary = "a value that is not finite ended the job"
        finding.evidence.weights_poisoned = False
        wording.add_last_clean(finding, model.updates.last, model)
        wording.write_into(finding, diagnosis)
        wording.blame_divergence(finding, model, diagnosis)
        if diagnosis.origin is None and len(model.backend.ranks) > 1:
            finding.role = ROLE_SUSPECT
        line = sites.short(sites.user_line(stack))
        ending = f"It reached no gradient. The job ended on it with {error}"
        finding.evidence.notes.append(printable(f"{ending}, from {line}."))
        if finding.role != ROLE_SUSPECT:
            guard(saving.hold_with_capsule, self._context, finding, model, diagnosis)
        return finding

    def _tensors_near(self, error: BaseException) -> Iterator[Tensor]:
        """Those of the frames that raised, and the operands of the last few operations."""
        records = list(self._context.recorder.log.context)[-_LATEST_OPERATIONS:]
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        own = [each for each in frames[::-1] if not sites.is_agent(each.f_code.co_filename)]
        inspected = [each.f_locals.values() for each in own[:_INSPECTED_FRAMES]]
        in_torch = bool(own) and sites.is_torch_or_agent(own[0].f_code.co_filename)
        recent = [[value.as_it_was() for value in each.operands] for each in records[::-1]]
        for values in [*inspected[:1], *recent] if in_torch else [*recent, *inspected]:
            yield from (each for each in list(values) if isinstance(each, Tensor))

    def _diagnosis(self, model: AuditedModel, culprit: Tensor | None) -> Diagnosis:
        context = self._context
        log = context.recorder.log
        if culprit is not None and (slot := log.slots.producer_of(culprit)) is not None:
            entries = needed_for(log.entries, [e for e in log.entries if slot in e.outputs])
            if can_replay_alone(entries):
                step = step_of(context, model, entries)
                step.loss = slot
                deadline = Deadline(context.options.diagnose_seconds)
                return search.diagnose(step, deadline, judge_clean=False)
        walk, last = late_values.walk(context, model), log.context[-1] if log.context else None
        provenance = Provenance()
        if last is not None and last.raised:
            provenance = walk.provenance_inside(last)
        elif culprit is not None:
            provenance = walk.provenance_of(storage_key(culprit))
        if provenance.origin is not None:
            return late_values.diagnosis_of(provenance, "the error")
        if provenance.received:
            return Diagnosis(notes=["The value came through a collective."])
        if provenance.from_data and not log.began_unrecorded:
            return Diagnosis(notes=["The value came in as data or as a constant."], from_data=True)
        return Diagnosis(notes=[f"No line is named: {provenance.doubt or 'it is not on record'}."])
