"""What the checks of a gradient share: how they report, and which layers a fault reaches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor
from torch.autograd.graph import Node

from gradaudit import sites
from gradaudit.capsule import saving
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.deep import Audit, DeepDetector
from gradaudit.detectors.base.findings import name_parameters, set_place
from gradaudit.guard import guard
from gradaudit.model.audited import AuditedModel
from gradaudit.sites import Place, printable
from gradaudit.tensors import graph
from gradaudit_protos.checks import FAILED, NOT_RUN, PASSED
from gradaudit_protos.v1.ingest_pb2 import Finding

KIND = "wrong_gradient"


@dataclass(kw_only=True, slots=True)
class Flaw:
    model: AuditedModel
    step: int
    place: Place
    summary: str
    why: str
    fix: str = ""
    # `error` only where it is proven, and `info` where it may well be meant.
    severity: str = "warning"
    # Relative to the right gradient.
    size: float | None = None
    parameters: Sequence[str] = ()
    op: str = ""
    notes: list[str] = field(default_factory=list)


class Check(DeepDetector):
    # Its name in `gradaudit_protos.checks`.
    name: ClassVar[str]

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.audit: Audit | None = None
        self._said: set[tuple[str, str]] = set()
        self._unsaved: list[tuple[Finding, AuditedModel]] = []

    def audit_began(self, audit: Audit) -> None:
        if self.is_wanted():
            self.audit = audit
            self.set_busy(True)

    def audit_ended(self) -> None:
        self.audit = None
        self.set_busy(bool(self._unsaved))

    def verdicts_given(self) -> None:
        """A finding's capsule holds the first backward that ends after it."""
        unsaved, self._unsaved = self._unsaved, []
        for finding, model in unsaved:
            if model in self.context.record.unreduced:
                guard(saving.publish_with_check, self.context, finding, model, self.name)
            elif model in self.context.models:
                self._unsaved.append((finding, model))
        if unsaved:
            self.set_busy(bool(self.audit or self._unsaved))

    def is_wanted(self) -> bool:
        return not self.context.options.ignores(KIND)

    def passed(self) -> None:
        self._say(PASSED, "")

    def not_run(self, reason: str) -> None:
        self._say(NOT_RUN, reason)

    def _say(self, result: str, detail: str) -> None:
        launch = self.context.link.launch
        if self.context.options.check and launch and (result, detail) not in self._said:
            self._said.add((result, detail))
            launch.note_check(self.name, result, printable(detail))

    def report(self, flaw: Flaw) -> Finding | None:
        """Return the finding, unless this place has one already."""
        options, line = self.context.options, sites.user_line(flaw.place.stack)
        names = [each for each in flaw.parameters if not options.ignores(KIND, each)]
        if options.ignores(KIND, flaw.place.module) or (flaw.parameters and not names):
            return None
        self._say(PASSED if flaw.severity == "info" else FAILED, "")
        key = (self.name, line, flaw.op, flaw.severity)
        if (finding := self.findings.once(KIND, flaw.model, key, flaw.step)) is None:
            return None
        finding.severity, finding.summary = flaw.severity, printable(flaw.summary)
        evidence = finding.evidence
        evidence.why, evidence.fix = printable(flaw.why), flaw.fix
        evidence.notes.extend(map(printable, flaw.notes))
        if flaw.size is not None:
            evidence.relative_error = flaw.size
        if flaw.op:
            finding.cause.op = printable(flaw.op)
        set_place(finding, flaw.place)
        name_parameters(finding, names)
        self.findings.publish(finding)
        if flaw.severity != "info" and options.capsule_mb:
            self._unsaved.append((finding, flaw.model))
            self.set_busy(True)
        return finding

    def names_of(self, leaves: Iterable[Tensor]) -> list[str]:
        """Of the audited parameters among them, in their models' order."""
        given, names = list(leaves), list[str]()
        for model in self.context.models:
            own = {id(model.backend.parameter_behind(each)) for each in given}
            names += [name for name, each in model.network.parameters.items() if id(each) in own]
        return names

    def names_behind(self, node: Node | None) -> list[str]:
        """Of the parameters whose gradient passes through this node."""
        return self.names_of(graph.leaves_of(graph.nodes_from([node])))


def percent(share: float) -> str:
    return f"{share:.0%}" if share < 10 else f"a factor of {share:,.0f}"
