"""A layer, or a module of several: its curves, and the incidents that name it."""

from gradaudit_auditor.errors import NotFoundError
from gradaudit_auditor.queries import Document
from gradaudit_cli.render.checkpoints import onset_lines
from gradaudit_cli.render.tables import Listing
from gradaudit_cli.ui.history import is_inside, overlap
from gradaudit_cli.ui.pages.timeline import MEASURE_NAMES, Timeline, layer_plot
from gradaudit_cli.ui.visit import Page, Visit

_LISTED_INCIDENTS, _LISTED_PARTS = 20, 48


def layer_page(visit: Visit) -> Page:
    timeline, module = Timeline.of(visit), visit.exact("module") or ""
    history = timeline.history
    if history is None or not (layers := history.inside(module)):
        raise NotFoundError(f"run {timeline.run['name']} has no history of a layer {module!r}")
    own = timeline.own
    began = [each for each in own if each["onset"] and overlap(each["onset"]["module"], module)]
    named = [each for each in own if each in began or _was_born_in(each, module)]
    plots = (layer_plot(history, module, measure, timeline.axis) for measure in MEASURE_NAMES)
    neighbours = {"Previous": layers[0] - 1, "Next": layers[-1] + 1}
    parts = [history.modules[at] for at in layers if history.modules[at] != module]
    values = {
        "timeline": timeline,
        "run": timeline.run,
        "module": module,
        "parent": module.rpartition(".")[0],
        "parts": parts[:_LISTED_PARTS],
        "more_parts": len(parts[_LISTED_PARTS:]),
        "neighbours": {
            word: history.modules[at]
            for word, at in neighbours.items()
            if 0 <= at < len(history.modules)
        },
        "onset": (began[-1], onset_lines(began[-1])[0]) if began else None,
        "near": [each for each in timeline.near_limit if is_inside(each["module"], module)],
        "plots": list(filter(None, plots)),
        "view": timeline.kept | {"module": module},
        "pinned": timeline.pinned | {"module": module},
        "incidents": Listing.of("incidents", named[:_LISTED_INCIDENTS]),
    }
    return Page("layer.html", module or "(root)", values)


def _was_born_in(incident: Document, module: str) -> bool:
    name, tensor = incident["cause"]["module"], incident["cause"]["tensor"]
    return any(each is not None and is_inside(each, module) for each in (name, tensor))
