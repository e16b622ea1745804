"""The whole comparison of two runs, and its document. docs/reference.md lists the fields."""

import math
from dataclasses import dataclass
from pathlib import Path

from gradaudit_auditor.errors import BadRequestError
from gradaudit_auditor.queries import Document, Queries
from gradaudit_cli.comparing.alignment import place_of_start
from gradaudit_cli.comparing.differences import Differences
from gradaudit_cli.comparing.parting import FEWEST_SAMPLES, first_parting
from gradaudit_cli.comparing.sameness import sameness
from gradaudit_cli.comparing.starts import how_started
from gradaudit_cli.comparing.trace import Trace, read_traces, shared_layers
from gradaudit_cli.render.text import counted
from gradaudit_cli.run_names import labels

_NOTHING_FOUND: Document = {
    "comparable": False,
    **dict.fromkeys(("reason", "model", "first_step", "last_step", "layers")),
    "identical": False,
    **dict.fromkeys(("identical_until", "step", "module", "measure", "sampled_step", "values")),
    "layers_apart": 0,
}


@dataclass(frozen=True, slots=True)
class Comparison:
    document: Document
    # Of the model that the document is about, lined up. Empty if no two models match.
    traces: tuple[Trace, ...] = ()


def compare(queries: Queries, one: Document, other: Document, folder: Path) -> Comparison:
    """Of several models, it tells of the one that parts first. `folder` is the jobs' `--dir`."""
    if one["id"] == other["id"]:
        raise BadRequestError(f"both are the same run, {one['name']}: give two different runs")
    runs = (one, other)
    shown = labels((run["name"], run["id"]) for run in runs)
    names = [shown[run["id"]] for run in runs]
    traces = [read_traces(queries, run) for run in runs]
    models = [_compare_models(*pair, names) for pair in _matching(*traces)]
    if models:
        found = min(models, key=_most_telling)
    elif lacking := [name for name, own in zip(names, traces, strict=True) if not own]:
        found = _not_comparable(f"there is no history of the layers of {' or '.join(lacking)}")
    else:
        found = _not_comparable("their models have no layer of the same name")
    notes = found.document["notes"]
    if len(models) > 1:
        notes.append(f"{len(models)} models were compared, and this is {found.document['model']}")
    started = [how_started(queries, run, folder) for run in runs]
    if unknown := [name for name, own in zip(names, started, strict=True) if "commit" not in own]:
        notes.append(
            f"the arguments and the commit of {' and '.join(unknown)} are not known: they stay"
            " under the job's --dir"
        )
    document = {
        "runs": [{"id": x["id"], "name": x["name"], "label": shown[x["id"]]} for x in runs],
        **found.document,
        **_first_poison(queries, runs, found),
        "started": {
            name: [value, started[1][name]]
            for name, value in started[0].items()
            if started[1].get(name, value) != value
        },
    }
    return Comparison(document, found.traces)


def _matching(ours: list[Trace], theirs: list[Trace]) -> list[tuple[Trace, Trace]]:
    """Models that share layers, each used once. A key may differ, as under another wrapper."""
    pairs = [(a, b) for a in ours for b in theirs if not set(a.modules).isdisjoint(b.modules)]
    found: list[tuple[Trace, Trace]] = []
    for a, b in sorted(pairs, key=lambda x: (x[0].modules != x[1].modules, x[0].key != x[1].key)):
        if not any(a is x or b is y for x, y in found):
            found.append((a, b))
    return found


def _most_telling(comparison: Comparison) -> tuple[bool, float, bool]:
    found = comparison.document
    step = math.inf if found["step"] is None else found["step"]
    return not found["comparable"], step, found["identical"]


def _not_comparable(reason: str, *traces: Trace) -> Comparison:
    return Comparison(_NOTHING_FOUND | {"reason": reason, "notes": []}, traces)


def _compare_models(one: Trace, other: Trace, names: list[str]) -> Comparison:
    traces, notes = [one, other], []
    for lost, kept in ((0, 1), (1, 0)):
        if place := place_of_start(traces[lost], traces[kept]):
            traces[lost] = traces[lost].moved(place.step)
            notes.append(
                f"{names[lost]} counts its steps from 0, and began with the weights that"
                f" {names[kept]} had at {'' if place.exact else 'about '}step {place.step:,.0f},"
                " so they are compared from there"
            )
            break
    one, other = traces
    differences = Differences(one, other)
    same = sameness(differences, one.norms, other.norms)
    if same.until is None and len(differences.pairs) < FEWEST_SAMPLES:
        spans = (
            f"{name} has steps {int(each.steps[0]):,} to {int(each.last_step):,}"
            for name, each in zip(names, traces, strict=True)
        )
        return _not_comparable(f"they have too few steps in common: {', '.join(spans)}", *traces)
    if alone := len({*one.modules, *other.modules}) - len(shared_layers(one, other)):
        notes.append(f"left out: {counted(alone, 'layer')} that only one of them has")
    found = _NOTHING_FOUND | {
        "comparable": True,
        "model": one.key,
        "first_step": int(max(one.steps[0], other.steps[0])),
        "last_step": int(min(one.last_step, other.last_step)),
        "layers": differences.layers,
        "identical": same.until is not None and same.ends is None,
        "identical_until": None if same.until is None else int(same.until),
        "notes": notes,
    }
    if parting := first_parting(differences, same):
        values = differences.values(parting.pair, parting.series)
        found |= parting.series._asdict() | {
            "step": int(parting.pair.step),
            "sampled_step": int(parting.pair.step),
            "values": [float(f"{each:.4g}") for each in values],
            "layers_apart": parting.layers,
        }
    if same.ends is not None and (
        same.abruptly or same.bitwise or (parting and parting.ends_sameness)
    ):
        found["step"] = int(min(same.ends, parting.pair.step if parting else math.inf))
    return Comparison(found, (one, other))


def _first_poison(queries: Queries, runs: tuple[Document, Document], found: Comparison) -> Document:
    """A NaN ends a run's history, so no sample shows that it parts there."""
    if not found.document["comparable"]:
        return {}
    steps = []
    for run, trace in zip(runs, found.traces, strict=True):
        known = ((run["poisoned"] or {}).get(name) for name in ("global_step", "step"))
        steps.append(next((x + trace.moved_by for x in known if x is not None), math.inf))
    sick = steps.index(step := min(steps))
    parted = math.inf if found.document["step"] is None else found.document["step"]
    if step >= min(parted, steps[1 - sick]) or step > found.traces[1 - sick].last_step:
        return {}
    incident = queries.incident(runs[sick]["poisoned"]["incident"])
    return {
        "identical": False,
        **dict.fromkeys(("step", "sampled_step"), int(step)),
        "module": incident["cause"]["module"],
        "measure": "finite",
        "values": [bool(sick), not sick],
        "layers_apart": 0,
    }
