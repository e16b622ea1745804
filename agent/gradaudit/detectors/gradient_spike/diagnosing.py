"""Explaining a spike in the step that had it, within a share of the run's time."""

import time
from typing import NamedTuple

from gradaudit.capsule import saving
from gradaudit.deadline import Deadline, diagnosing
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.steps import (
    PEERS_SECONDS,
    can_replay_together,
    replaying_together,
    step_behind_gradient,
)
from gradaudit.detectors.gradient_spike import wording
from gradaudit.detectors.gradient_spike.cause import find_cause
from gradaudit.detectors.gradient_spike.ordinary import OrdinarySteps
from gradaudit.detectors.gradient_spike.updates import UpdateLog
from gradaudit.diagnose.origins.search import Diagnosis
from gradaudit.diagnose.origins.step import Spiked
from gradaudit.diagnose.replay.exchange import Exchange
from gradaudit.diagnose.rows import Rows, find_rows
from gradaudit.model.audited import AuditedModel
from gradaudit.sites import printable
from gradaudit_protos.v1.ingest_pb2 import ROLE_ORIGIN, Finding

_SHARE = 0.01
# So many are diagnosed however young the run is, if together they fit in one deadline.
_IN_ADVANCE = 8


class Suspect(NamedTuple):
    model: AuditedModel
    finding: Finding
    spiked: Spiked
    # Otherwise it is a spike only if a replay finds its cause.
    beyond_doubt: bool = True
    # The run has converged, so any hard sample stands out. Rows alone are then no cause.
    may_be_a_hard_batch: bool = False


class Diagnoser:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._began = time.monotonic()
        self._spent = 0.0
        self._count = 0

    def _seconds(self) -> float:
        """How long the next diagnosis may take."""
        limit = self._context.options.diagnose_seconds
        earned = _SHARE * (time.monotonic() - self._began)
        advance = limit if self._count < _IN_ADVANCE else 0.0
        left = min(limit, max(earned, advance) - self._spent)
        return left if left > self._spent / max(1, self._count) else 0.0

    def explain(self, suspect: Suspect, ordinary: OrdinarySteps, updates: UpdateLog) -> bool:
        """Return whether it stands as a spike."""
        if not (seconds := self._seconds()):
            reason = "No replay ran: the time for diagnoses is used up."
            return _without_replay(suspect, reason, updates)
        began = time.monotonic()
        try:
            with diagnosing():
                return self._explain(suspect, ordinary, updates, Deadline(seconds))
        finally:
            self._spent += time.monotonic() - began
            self._count += 1

    def _explain(
        self, suspect: Suspect, ordinary: OrdinarySteps, updates: UpdateLog, deadline: Deadline
    ) -> bool:
        model, backend = suspect.model, suspect.model.backend
        alone = backend.ask_for_weights(deadline.left)
        if not (alone or (can_replay_together(backend) and suspect.spiked.is_whole)):
            reason = "No replay ran: this rank holds only a part of the model."
            return _without_replay(suspect, reason, updates)
        with replaying_together(self._context, model, deadline, "spike", PEERS_SECONDS) as peers:
            return self._search(suspect, ordinary, updates, deadline, peers)

    def _search(
        self,
        suspect: Suspect,
        ordinary: OrdinarySteps,
        updates: UpdateLog,
        deadline: Deadline,
        peers: Exchange | None,
    ) -> bool:
        model, finding, spiked, beyond_doubt, may_be_a_hard_batch = suspect
        context, evidence = self._context, finding.evidence
        step = step_behind_gradient(context, model, follows_a_fault=False)
        if isinstance(step, str):
            return _without_replay(suspect, step, updates)
        step.exchange, step.is_error = peers, False
        cause, rows = find_cause(step, spiked, ordinary, deadline), Rows()
        if cause.step is not None and not cause.any_batch and (peers or not cause.received):
            # Rows are blamed only if the rest of the batch is ordinary.
            bound = min(cause.bound, 10 * spiked.usual)
            rows = find_rows(cause.step, bound, deadline, batch_is_to_blame=bool(cause.phase))
        if model.backend.values_cross_ranks and (cause.step is None or cause.received):
            evidence.notes.extend(map(printable, cause.notes))
            return _without_replay(suspect, "It may have come from another rank.", updates)
        finding.role, change = ROLE_ORIGIN, updates.change()
        rows.write_into(finding)
        pinned = bool(cause.op or cause.argument or (rows.samples and not may_be_a_hard_batch))
        if cause.any_batch:  # With no update to blame, the script may have meant it.
            stands = (spiked.is_whole and beyond_doubt) or change is not None
        else:
            stands = pinned or beyond_doubt
        if not stands:
            return False
        if change and not pinned:
            cause.phase = ""  # The control may have been lucky with those weights.
        wording.write_cause(finding, cause)
        if cause.any_batch and change:
            wording.write_update(finding, change)
        elif change and not pinned:
            wording.mention_update(finding, change)
        if cause.step is not None:
            saving.publish_with_capsule(context, finding, cause.step, Diagnosis(), deadline)
        return True


def _without_replay(suspect: Suspect, reason: str, updates: UpdateLog) -> bool:
    suspect.finding.evidence.notes.append(reason)
    if change := updates.changed_setting():
        wording.mention_update(suspect.finding, change)
    return suspect.beyond_doubt
