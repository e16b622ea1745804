"""A run of steps in which training changes nothing, and the finding that it becomes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.findings import name_parameters, set_place
from gradaudit.detectors.base.moments import Moment
from gradaudit.model.audited import AuditedModel
from gradaudit.model.updates import rate_as_number
from gradaudit.sites import Place, printable
from gradaudit_protos.v1.ingest_pb2 import Finding

KIND = "not_learning"
# A span is reported at this length, or at the shorter one if it has been the whole of a run.
SUSTAINED, WHOLE_RUN = 64, 10


class Reason(NamedTuple):
    summary: str
    why: str
    fix: str
    place: Place = Place()
    parameters: Sequence[str] = ()
    # A script may well mean it, so it is only an `info`.
    may_be_meant: bool = False
    # No script means it, so it stays a warning when learning goes on.
    never_meant: bool = False


class Span:
    def __init__(
        self, context: Context, model: AuditedModel, step: int, *, from_the_start: bool
    ) -> None:
        self._context, self._model = context, model
        self.born = Moment.earlier(model, step)
        self.from_the_start = from_the_start
        self.length = 0
        # None while nothing speaks for a fault.
        self.reason: Reason | None = None
        self.finding: Finding | None = None

    def report(self) -> None:
        """Publish it, or bring its finding up to date. A model has one such warning at a time."""
        findings, model, reason = self._context.findings, self._model, self.reason
        if (finding := self.finding) is not None:
            findings.count_again(finding, model, steps=max(0, self.length - finding.count))
            return
        if reason is None or findings.stands(KIND, model):
            return
        if self._context.options.ignores(KIND, reason.place.module, *reason.parameters[:1]):
            return
        if (finding := findings.once(KIND, model, (model.key, self.born, reason.summary))) is None:
            return
        self.finding, evidence = finding, finding.evidence
        self.born.stamp(finding)
        finding.count, finding.severity = self.length, "info" if reason.may_be_meant else "warning"
        finding.summary, evidence.why, evidence.fix = map(printable, reason[:3])
        set_place(finding, reason.place)
        if reason.parameters:
            finding.cause.tensor = printable(reason.parameters[0])
            name_parameters(finding, reason.parameters)
        findings.publish(finding)

    def end(self) -> None:
        """The model learns after all, as it does when a first epoch only warms up."""
        if (finding := self.finding) is not None and self.reason is not None:
            finding.resolved = True
            finding.severity = finding.severity if self.reason.never_meant else "info"
            finding.evidence.notes.append(f"By step {self._model.step} that was over.")
            self._context.findings.publish(finding)

    def close(self) -> None:
        """The model's audit ends."""
        if self.finding is not None or (self.from_the_start and self.length >= WHOLE_RUN):
            self.report()


def another_model_learns(context: Context, model: AuditedModel) -> bool:
    """Then this one may only be waiting for its turn, as a critic does that joins in later."""
    since = min((each.time for each in model.updates.recent()), default=math.inf)
    return any(
        other is not model
        and (last := other.updates.last) is not None
        and last.time > since
        and any(norm for _, norm in other.course)
        and any(rate != 0 for rate in map(rate_as_number, last.rates))
        for other in context.models
    )
