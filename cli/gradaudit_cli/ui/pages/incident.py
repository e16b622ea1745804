"""An incident: all that `show` says, in its words, with pictures."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import escape
from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Number, String

from gradaudit_auditor.queries import Document, Queries
from gradaudit_cli.capsules import replay_lines
from gradaudit_cli.render import explanation
from gradaudit_cli.render.stack import frame
from gradaudit_cli.run_names import LATEST
from gradaudit_cli.ui.history import History, Span
from gradaudit_cli.ui.pages.timeline import MEASURE_NAMES, choose_history, layer_plot
from gradaudit_cli.ui.pictures.curves import Curve, Plot, plot
from gradaudit_cli.ui.pictures.steps import StepAxis
from gradaudit_cli.ui.templating import render
from gradaudit_cli.ui.visit import Page, Visit

# Which of `show`'s rows go where, in this order. Any other goes under `details`.
_SECTIONS = {
    "advice": ("seen to", "why", "fix", "note"),
    "way": (
        *("rows", "batch", "cause", "overflow", "operands", "version", "error", "path"),
        *("parameters", "ranks", "position", "waited"),
    ),
    "next": ("verdict", "weights", "onset", "checkpoint", "restarts", "replay"),
}
_TOKEN_STYLES = {Keyword: "keyword", String: "string", Number: "number", Comment: "comment"}
_LEXER = PythonLexer()


@dataclass(frozen=True, slots=True)
class Excerpt:
    place: str
    line: int
    remark: str
    # By number, each as pieces with their styles.
    lines: dict[int, list[tuple[str, str]]]


def incident_page(visit: Visit) -> Page:
    source, id = visit.source, visit.text("id")
    incident = source.incident(id) if id == LATEST else visit.queries.incident(id)
    return _page(incident, visit.queries, replay_lines(incident, source.dir, source.flags()))


def standalone_page(incident: Document, queries: Queries) -> str:
    """It holds the JSON too, so that `show` can read it."""
    return render(_page(incident, queries, []), root=None)


def _page(incident: Document, queries: Queries, replay: Sequence[str]) -> Page:
    rows: dict[str, list[str]] = {}
    for group in explanation.row_groups(incident, replay):
        for label, lines in group:
            if said := list(filter(None, lines)):
                rows.setdefault(label, []).extend(said)
    if "grad norm" in rows:
        # A plot stands in for the terminal's bars.
        rows["grad norm"] = list(map(explanation.without_sparkline, rows["grad norm"]))
    sections = {
        name: {label: rows.pop(label) for label in labels if label in rows}
        for name, labels in _SECTIONS.items()
    }
    related = [incident["symptom_of"], incident["repeat_of"], *incident["poisoned_by"]]
    values = sections | {
        "incident": incident,
        "identity": explanation.identity(incident),
        "excerpts": [_excerpt(*each) for each in explanation.sites(incident)],
        "details": rows,
        "related": [each["incident"] for each in related if each],
        "plots": list(filter(None, _plots(incident, queries))),
        "json": escape(json.dumps(incident, indent=2)),
    }
    title = f"{incident['kind']} in {incident['run']}"
    return Page("incident.html", title, values)


def _excerpt(site: Document, remark: str) -> Excerpt:
    lines = {number: _pieces(line) for number, line in explanation.source_lines(site).items()}
    return Excerpt(frame(site), site["line"], remark, lines if site["line"] in lines else {})


def _pieces(line: str) -> list[tuple[str, str]]:
    """Each line by itself, since an excerpt may begin inside a string."""
    return [
        (next((style for kind, style in _TOKEN_STYLES.items() if token in kind), ""), text)
        for _, token, text in _LEXER.get_tokens_unprocessed(line)
    ]


def _plots(incident: Document, queries: Queries) -> Iterator[Plot | None]:
    onset, evidence = incident["onset"], incident["evidence"]
    if onset and onset["measure"] in MEASURE_NAMES:
        histories = queries.history(incident["run_id"], incident["attempt"])
        key, module = incident["model_key"], onset["module"]
        if chosen := choose_history(histories, [incident], model=key, module=module):
            history = History(chosen)
            began = int(history.number(onset["step"]))
            last = int(history.number(incident["step"])) if incident["step"] else history.last_step
            last = max(last, began + 1)
            # Three times as far back before the onset as the fault lies after it.
            span = Span(max(history.first_step, began - 3 * (last - began)), last)
            axis = StepAxis.of(span, [incident], history.number)
            yield layer_plot(history, module, onset["measure"], axis)
    before = evidence["norm_history"]
    if len(before) > 1:
        norms = Curve(
            "", np.arange(-len(before), 1.0), np.array([*before, evidence["norm"]], float)
        )
        axis = StepAxis.of(Span(-len(before), 0))
        yield plot("Gradient norm", [norms], axis, "this rank's, in the steps before the fault")
