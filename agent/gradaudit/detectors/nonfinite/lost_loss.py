"""A non-finite loss that never reaches backward, because the script skips it or raises."""

import time
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit import sites, torch_internals
from gradaudit.backends.base.standby import Standby
from gradaudit.capsule import saving
from gradaudit.deadline import Deadline, diagnosing
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.steps import (
    PEERS_SECONDS,
    can_replay_alone,
    can_replay_together,
    replaying_together,
    step_of,
    why_no_replay,
)
from gradaudit.detectors.base.token_bucket import TokenBucket
from gradaudit.detectors.nonfinite.diagnosing import Diagnoser
from gradaudit.detectors.nonfinite.fatal_errors import is_about_nan
from gradaudit.detectors.nonfinite.faults import Faults
from gradaudit.detectors.nonfinite.wording import add_last_clean
from gradaudit.diagnose.origins import search
from gradaudit.diagnose.origins.search import Diagnosis
from gradaudit.hooks import operations
from gradaudit.model.audited import AuditedModel
from gradaudit.ranks.barrier import StoreBarrier
from gradaudit.record.entries import OP, Entry, Slot, needed_for
from gradaudit.tensors.values import has_nan, is_finite
from gradaudit_protos.v1.ingest_pb2 import ROLE_SUSPECT, Finding

_FORWARDS_PER_STEP = 8
# Where ranks share a flag and all give up at once, the origin needs a moment to say that it is one.
_HEAD_START_SECONDS = 0.5


class _Held(NamedTuple):
    finding: Finding
    # The line that read the value, and the model's call that it came from.
    line: sites.Line | None
    forward: Entry
    forwards: int


class LostLoss:
    """It looks only where the script itself reads a value, so it adds no wait for the device.

    The finding is held back until it is clear that no backward follows. A backward has its own
    check, which knows whether the value mattered.
    """

    def __init__(self, context: Context, faults: Faults, diagnoser: Diagnoser) -> None:
        self._context = context
        self._faults = faults
        self._diagnoser = diagnoser
        self._checked: list[tuple[str, Tensor, Slot]] = []
        self._held: _Held | None = None
        self._seen = False
        # How many backwards there had been when the script last read a check of the model's values.
        self._read_before = -1
        self._latest: Finding | None = None
        # Lines that read a non-finite value and then trained on, finitely.
        self._harmless: set[sites.Line | None] = set()
        self._allowance = TokenBucket(burst=8, rounds_per_token=100)
        self._standbys: dict[AuditedModel, Standby | None] = {}

    @property
    def _barrier(self) -> StoreBarrier:
        return StoreBarrier(f"{self._context.reporter.rank.attempt_id}/loss", 1)

    def value_inspected(self, name: str, tensor: Tensor) -> bool:
        """Return whether the next forward or backward must be reported."""
        reads = name in operations.READS
        if name != "__bool__":
            slot = self._context.recorder.log.slots.of(tensor)
            wanted = tensor.numel() == 1 or name.startswith("is")
            if slot is not None and slot.from_model and wanted:
                self._checked = [*self._checked[-7:], (name, tensor.detach(), slot)]
        if self._checked and (reads or name == "__bool__"):
            checked, self._checked, self._read_before = self._checked, [], self._context.backwards
            for check, value, slot in checked:
                if has_nan(value) if check == "isnan" else not is_finite(value):
                    self._look_into(slot)
        return bool(self._checked) or self._seen or self._held is not None

    def forward_raised(self, model: AuditedModel, error: BaseException) -> bool:
        """Return whether this has explained the error."""
        entries = self._context.recorder.log.entries
        recorded = entries and model in entries[-1].models and torch.is_grad_enabled()
        if recorded and is_about_nan(error):
            self._diagnose(needed_for(entries, entries[-1:]), None)
            self._confirm()
        return self._seen

    def end_with_what_is_held(self) -> bool:
        """The job is about to end. Return whether a finding was waiting for its backward."""
        held = self._held is not None
        self._confirm()
        return held

    def has_explained(self) -> bool:
        """Whether the forward under way has been seen to give a value that is not finite."""
        return self._seen

    def _look_into(self, slot: Slot) -> None:
        entries = self._context.recorder.log.entries
        makers = [entry for entry in entries if slot in entry.outputs]
        self._diagnose(needed_for(entries, makers), slot)

    def _diagnose(self, entries: list[Entry], loss: Slot | None) -> None:
        line = sites.user_line(sites.current_stack())
        model = next((each for entry in reversed(entries) for each in entry.models), None)
        if self._seen or model is None or line in self._harmless:
            return
        if any(self._faults.is_poisoned(each) for entry in entries for each in entry.models):
            return
        if not model.backend.holds_whole_model and self._faults.is_faulty(model):
            return  # The fault before may have poisoned a peer's shard.
        forward = next(entry for entry in reversed(entries) if entry.models)
        evaluating = forward.training is False and not self._context.recorder.trains_in_eval_mode
        if evaluating or model not in self._context.recorder.log.unreduced:
            return
        self._seen = True
        if self._held is not None:
            self._held.finding.count += 1
            return
        if not self._allowance.take(self._context.recorder.forwards):
            if self._latest is not None:
                self._latest.count += 1
                self._context.reporter.publish(self._latest, at_once=False)
            return
        with diagnosing():
            self._barrier.arrive(diagnosing=True)
            standby = self._standbys.get(model)
            try:
                with nullcontext() if standby is None else standby.borrowing():
                    self._find_cause(model, entries, loss, line)
            finally:
                self._barrier.done()

    def _find_cause(
        self, model: AuditedModel, entries: list[Entry], loss: Slot | None, line: sites.Line | None
    ) -> None:
        context = self._context
        if bad_weights := self._faults.finding_for_weights(model):
            context.findings.publish_safely(bad_weights)
            return
        deadline = Deadline(context.options.diagnose_seconds)
        step = step_of(context, model, entries)
        step.loss, step.raised = loss, loss is None
        if can_replay_alone(entries, made_up_weights=model.backend.can_borrow()):
            diagnosis = search.diagnose(step, deadline, judge_clean=False)
        elif loss is not None and can_replay_together(model.backend):
            fault = f"loss-{self._context.recorder.forwards}"
            with replaying_together(context, model, deadline, fault, PEERS_SECONDS) as peers:
                step.exchange = peers
                diagnosis = search.diagnose(step, deadline, judge_clean=False)
        else:
            diagnosis = Diagnosis(notes=[why_no_replay(context, entries)])
        shared = diagnosis.met_collective or any(
            entry.kind == OP and (facts := operations.facts_of(entry.target)) and facts.collective
            for entry in entries
        )
        shared |= model.backend.values_cross_ranks
        # No rank of such a mesh can replay now, so none would report it.
        unclaimed = model.backend.replay_group is not None and step.exchange is None
        if diagnosis.origin is None and ((shared and not unclaimed) or loss is None):
            return  # It may be a peer's value, or an error about something else.
        if diagnosis.origin is not None and diagnosis.origin.deliberate:
            return
        finding = context.findings.new("nonfinite", model)
        finding.evidence.weights_poisoned = False
        if unclaimed:
            finding.role = ROLE_SUSPECT
        add_last_clean(finding, model.updates.last, model)
        finding.summary = "the loss was not finite"
        self._diagnoser.write_into(finding, diagnosis, model)
        origin = diagnosis.origin
        if origin and origin.op is None and origin.tensor in model.network.parameters:
            finding.role = ROLE_SUSPECT  # Its own shard is finite, so it has borrowed the value.
        finding.evidence.notes.append("No backward followed, so no gradient was affected.")
        self._held = _Held(
            finding,
            line,
            next(e for e in reversed(entries) if e.models),
            self._context.recorder.forwards,
        )
        seconds = min(30.0, context.options.stall_seconds / 2)
        saving.publish_with_capsule(context, finding, step, diagnosis, deadline, seconds)
        context.reporter.wait_until_spooled()

    def backward_began(self, backward: Entry | None) -> None:
        self._checked.clear()
        held, self._seen = self._held, False
        entries = self._context.recorder.log.entries
        if held is None:
            return
        if backward is not None and held.forward not in needed_for(entries, [backward]):
            self._confirm()
            return
        self._held = None
        self._context.reporter.withdraw(held.finding)
        saving.discard(self._context, held.finding)
        self._harmless.add(held.line)

    def note_faulty_gradient(self) -> None:
        """The value did matter, so the line that read it is worth a look again."""
        self._harmless.clear()

    def stand_by(self, model: AuditedModel) -> None:
        """After its first forward, by when this rank has told the reporter of its device."""
        if model not in self._standbys and model.backend.borrows_weights:
            context = self._context
            attempt, seconds = context.reporter.rank.attempt_id, context.options.diagnose_seconds
            self._standbys[model] = Standby.of(model, attempt, seconds)

    def note_forward(self, model: AuditedModel) -> None:
        if standby := self._standbys.get(model):
            standby.note_forward()
        self._checked.clear()
        self._seen = False
        if (
            self._held is not None
            and self._context.recorder.forwards > self._held.forwards + _FORWARDS_PER_STEP
        ):
            self._confirm()

    def forget(self, model: AuditedModel) -> None:
        if standby := self._standbys.pop(model, None):
            standby.close()

    def _confirm(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            self._latest = held.finding
            self._context.reporter.publish(held.finding)

    def before_exit(self) -> None:
        """A peer may be diagnosing the value that made this rank give up."""
        if (self._seen or self._read_before == self._context.backwards) and torch_internals.has(
            torch_internals.REPLAY
        ):
            if not self._seen and self._context.reporter.rank.world_size > 1:
                time.sleep(_HEAD_START_SECONDS)
            self._barrier.wait(self._context.options.diagnose_seconds, for_all=False)
        self._confirm()
