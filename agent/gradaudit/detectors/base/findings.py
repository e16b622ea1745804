"""Making findings and sending them. A fault that recurs is one finding with a count."""

from collections.abc import Callable, Hashable, Sequence

from gradaudit import sites
from gradaudit.model.audited import AuditedModel
from gradaudit.report.link import Link
from gradaudit.sites import Place, Stack, printable
from gradaudit_protos.kinds import DECLARED
from gradaudit_protos.v1.ingest_pb2 import ROLE_ORIGIN, Finding

_NAMED_PARAMETERS = 16
_PLACES_PER_KIND = 64


class Findings:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._known: dict[str, dict[Hashable, Finding]] = {}
        # Each adds what it knows to a finding that is about to be sent.
        self.annotators: list[Callable[[Finding], object]] = []

    def new(self, kind: str, model: AuditedModel, step: int | None = None) -> Finding:
        """A finding born in the step under way, or in an earlier `step`."""
        self._link.follow(model.progress, model.backend.device)
        step = model.step if step is None else step
        global_step, last = model.global_step(), model.updates.last
        if global_step is not None and last is not None and last.step >= step:
            global_step -= 1
        finding = Finding(
            kind=kind,
            severity=DECLARED[kind].severity,
            role=ROLE_ORIGIN,
            model=model.key,
            round=model.round_of_fault(step) if kind == "nonfinite" else model.round,
            last_round=model.round,
            step=step,
            last_step=step,
            global_step=global_step,
            count=1,
        )
        finding.evidence.norm_history.extend(model.norms)
        return finding

    def once(
        self, kind: str, model: AuditedModel, place: Hashable = None, step: int | None = None
    ) -> Finding | None:
        """A new finding to fill in and publish, or None after counting the one for this place."""
        known = self._known.setdefault(kind, {})
        place = (place, model.progress.model.trial.generation)
        if place in known:
            self.count_again(known[place], model)
        elif len(known) < _PLACES_PER_KIND:
            return known.setdefault(place, self.new(kind, model, step))
        return None

    def stands(self, kind: str, model: AuditedModel) -> bool:
        """Whether `once` has made an alarm of this kind about the model, which is not over."""
        own = (each for each in self._known.get(kind, {}).values() if each.model == model.key)
        return any(each.severity != "info" and not each.resolved for each in own)

    def count_again(self, finding: Finding, model: AuditedModel, steps: int = 1) -> None:
        """The same fault has touched so many more steps, up to the one under way."""
        if finding.model == model.key and finding.last_round < model.round:
            finding.count += steps * (finding.last_step != model.step)
            finding.last_round, finding.last_step = model.round, model.step
            if (global_step := model.global_step(exactly=False)) is not None:
                finding.last_global_step = global_step
            self.publish(finding, at_once=False)

    def annotate(self, finding: Finding) -> None:
        for annotator in self.annotators:
            annotator(finding)

    def publish(self, finding: Finding, *, at_once: bool = True) -> None:
        """Publishing a finding again revises it."""
        if at_once:
            self.annotate(finding)
        self._link.reporter.publish(finding, at_once=at_once)

    def publish_safely(self, finding: Finding) -> None:
        """After this the finding outlives the process, which may be about to crash."""
        self.publish(finding)
        self._link.reporter.wait_until_spooled()

    def start_afresh(self) -> None:
        """A notebook's cell is run again, and its user wants to be told of each fault again."""
        self._known.clear()


def name_parameters(finding: Finding, parameters: Sequence[str]) -> None:
    finding.evidence.parameters[:] = map(printable, parameters[:_NAMED_PARAMETERS])
    finding.evidence.parameter_count = len(parameters)


def set_place(finding: Finding, place: Place) -> None:
    if site := sites.to_site(sites.user_line(place.stack)):
        finding.cause.site.CopyFrom(site)
    if place.module is not None:
        finding.cause.module = printable(place.module)
    del finding.evidence.stack[:]
    finding.evidence.stack.extend(sites.to_sites(place.stack))


def set_saved_site(finding: Finding, stack: Stack) -> None:
    if site := sites.to_site(sites.user_line(stack)):
        finding.cause.saved_site.CopyFrom(site)
