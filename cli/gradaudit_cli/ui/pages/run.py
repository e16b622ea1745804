"""A run: its curves, its layers, its ranks and its incidents."""

from collections.abc import Iterator, Sequence

import numpy as np

from gradaudit_auditor.errors import BadRequestError, NotFoundError
from gradaudit_auditor.queries import Document
from gradaudit_cli.render.checkpoints import onset_lines
from gradaudit_cli.render.tables import Listing, why_unknown
from gradaudit_cli.ui.history import History
from gradaudit_cli.ui.pages.timeline import MARKED, MEASURE_NAMES, Timeline, gravest
from gradaudit_cli.ui.pictures.curves import Curve, Plot, plot
from gradaudit_cli.ui.pictures.heat_map import HeatMap, heat_map
from gradaudit_cli.ui.pictures.rank_grid import RankGrid, rank_grid
from gradaudit_cli.ui.pictures.steps import StepAxis
from gradaudit_cli.ui.visit import Page, Visit

_LISTED_INCIDENTS = 20


def run_page(visit: Visit) -> Page:
    timeline = Timeline.of(visit)
    run, history, incidents = timeline.run, timeline.history, timeline.incidents
    measure, within = visit.text("measure") or "weight_norm", visit.text("within")
    if measure not in MEASURE_NAMES:
        raise BadRequestError(f"`measure` takes one of {', '.join(MEASURE_NAMES)}")
    onsets = [each for each in timeline.own if each["onset"]]
    began = min(onsets, key=lambda each: each["onset"]["step"], default=None)
    attempt = history.attempt if history else visit.text("attempt")
    ranks = visit.queries.ranks(run["id"], attempt)
    shown = {"measure": visit.text("measure") or None, "within": within or None}
    values = {
        "timeline": timeline,
        "run": run,
        "facts": Listing.of("runs", [run]),
        "unknown": why_unknown(run),
        "gravest": gravest(run, incidents),
        "onset": began and (began["onset"]["module"], onset_lines(began)[0]),
        "plots": list(filter(None, _plots(history, timeline.axis))) if history else [],
        "marked": MARKED,
        "measure": measure,
        "measures": MEASURE_NAMES,
        "within": within,
        "view": timeline.kept | shown,
        "pinned": timeline.pinned | shown,
        "attempt_number": ranks["attempt_number"] if ranks else run["attempts"],
        "namesakes": len(visit.queries.runs(name=run["name"], limit=2)) > 1,
        "heat_map": _heat_map(timeline, measure, within),
        "ranks": ranks and _ranks(ranks, incidents, visit.number("rank")),
        "chosen_rank": visit.number("rank"),
        "incidents": Listing.of("incidents", incidents[:_LISTED_INCIDENTS]),
    }
    return Page("run.html", run["name"], values)


def _plots(history: History, axis: StepAxis) -> Iterator[Plot | None]:
    yield plot("Loss", [Curve("", history.steps, history.of_model["loss"])], axis, "sampled")
    width = history.norm_width
    remark = f"least and greatest of each {width:,} steps" if width > 1 else ""
    yield plot("Gradient norm", [Curve.of("", history.norms)], axis, remark)
    for name, title in (("learning_rate", "Learning rate"), ("loss_scale", "Loss scale")):
        values = history.of_model[name]
        if len(set(values[~np.isnan(values)])) > 1:
            # A schedule that ends near 0 would be all tail on a log scale.
            curve, linear = Curve("", history.steps, values), name == "learning_rate"
            yield plot(title, [curve], axis, "sampled", linear=linear)


def _heat_map(timeline: Timeline, measure: str, within: str) -> HeatMap | None:
    if (history := timeline.history) is None:
        return None
    layers = [at for at, name in enumerate(history.modules) if within.lower() in name.lower()]
    return heat_map(history, measure, timeline.axis.span, layers) if layers else None


def _ranks(ranks: Document, incidents: Sequence[Document], chosen: int | None) -> RankGrid | None:
    size = len(ranks["states"])
    if chosen is not None and chosen >= size:
        raise NotFoundError(f"there is no rank {chosen}: this attempt's last is {size - 1}")
    return rank_grid(ranks, incidents, chosen) if size > 1 else None
