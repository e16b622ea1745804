"""The axis of steps that a page's pictures share, with its incidents marked."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from matplotlib.ticker import MaxNLocator

from gradaudit_auditor.pages import incident_page
from gradaudit_auditor.queries import Document
from gradaudit_cli.render import brief
from gradaudit_cli.render.checkpoints import onset_lines
from gradaudit_cli.ui.history import Span

# Of marks that would overlap, the first of these stays.
_PRECEDENCE = ("error", "warning", "info")
_PLACES = 60


@dataclass(frozen=True, slots=True)
class Tick:
    percent: float
    label: str


@dataclass(frozen=True, slots=True)
class Mark:
    percent: float
    # A severity, `onset`, `checkpoint` or `parting`.
    style: str
    text: str
    address: str | None = None


@dataclass(frozen=True, slots=True)
class StepAxis:
    span: Span
    ticks: list[Tick]
    marks: list[Mark]

    @classmethod
    def of(
        cls,
        span: Span,
        incidents: Iterable[Document] = (),
        number: Callable[[float], float] = float,
    ) -> "StepAxis":
        """`number` gives the place on the axis of one of an incident's own steps."""
        locator = MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10])
        steps = map(int, locator.tick_values(span.first, span.last))
        ticks = [Tick(span.percent(x), _label(x)) for x in steps if span.first <= x <= span.last]
        marks: dict[tuple[int, str], Mark] = {}
        for incident in sorted(incidents, key=lambda each: _rank(each["severity"])):
            for step, style, text in _moments(incident):
                if step is not None and span.first <= (at := number(step)) <= span.last:
                    mark = Mark(span.percent(at), style, text, incident_page(incident["id"]))
                    kind = "incident" if style == incident["severity"] else style
                    marks.setdefault((int(mark.percent * _PLACES / 100), kind), mark)
        return cls(span, ticks, list(marks.values())[::-1])

    def marking(self, step: int | None, style: str, text: str) -> "StepAxis":
        if step is None or not self.span.first <= step <= self.span.last:
            return self
        return replace(self, marks=[*self.marks, Mark(self.span.percent(step), style, text)])

    @property
    def styles(self) -> list[str]:
        return list(dict.fromkeys(mark.style for mark in reversed(self.marks)))


def _rank(severity: str) -> int:
    return _PRECEDENCE.index(severity) if severity in _PRECEDENCE else len(_PRECEDENCE)


def _moments(incident: Document) -> Iterator[tuple[int | None, str, str]]:
    severity, kind = incident["severity"], incident["kind"]
    yield incident["step"], severity, f"{kind} {brief.when(incident)}: {incident['summary']}"
    for again in incident["recurrences"]:
        yield again["step"], severity, f"{kind} again at {brief.step_names(incident, [again])}"
    if onset := incident["onset"]:
        yield onset["step"], "onset", onset_lines(incident)[0]
    for checkpoint in filter(None, (incident["checkpoint"], (onset or {}).get("checkpoint"))):
        yield checkpoint["step"], "checkpoint", f"checkpoint {checkpoint['path']}"


def _label(step: int) -> str:
    for size, letter in ((10**6, "M"), (10**3, "k")):
        if step >= max(size, 10**4) and step % (size // 10) == 0:
            return f"{step / size:g}{letter}"
    return f"{step:,}"
