"""Two runs on the same plots, with what `gradaudit diff` says of them."""

from collections.abc import Iterator, Sequence

import numpy as np

from gradaudit_auditor.errors import BadRequestError
from gradaudit_cli.comparing.comparison import compare
from gradaudit_cli.comparing.trace import Trace, shared_layers
from gradaudit_cli.norm_points import measured_norms
from gradaudit_cli.render import comparison
from gradaudit_cli.ui.pages.timeline import MEASURE_NAMES
from gradaudit_cli.ui.pictures.curves import Curve, Plot, plot
from gradaudit_cli.ui.pictures.steps import StepAxis
from gradaudit_cli.ui.visit import Page, Visit


def compare_page(visit: Visit) -> Page:
    if len(named := visit.parameters.get("run", ())) != 2:
        raise BadRequestError(f"tick two runs to compare, not {len(named)}")
    # The older one first, since that is usually the one that was good.
    one, other = sorted(map(visit.run, named), key=lambda run: (run["started"], run["name"]))
    compared = compare(visit.queries, one, other, visit.source.job_dir)
    found, traces = compared.document, compared.traces
    names = [run["label"] for run in found["runs"]]
    first = min((int(each.steps[0]) for each in traces), default=0)
    span = visit.span(first, max((int(each.last_step) for each in traces), default=0))
    axis = StepAxis.of(span).marking(found["step"], "parting", comparison.verdict(found))
    modules = list(shared_layers(*traces)) if traces else []
    chosen = visit.exact("module")
    module = next((x for x in (chosen, found["module"], *modules) if x in modules), None)
    values = {
        "found": found,
        "verdict": comparison.verdict(found),
        "findings": comparison.findings(found),
        "started": comparison.started_rows(found),
        "view": {"run": [one["id"], other["id"]], "module": chosen, **visit.zoom()},
        "axis": axis,
        "plots": list(filter(None, _model_plots(traces, names, axis))),
        "modules": modules,
        "module": module,
        "layer_plots": [
            plot(title, _curves(traces, names, measure, module), axis)
            for measure, title in (MEASURE_NAMES.items() if module is not None else ())
        ],
    }
    return Page("compare.html", " and ".join(names), values)


def _model_plots(
    traces: Sequence[Trace], names: Sequence[str], axis: StepAxis
) -> Iterator[Plot | None]:
    yield plot("Loss", _curves(traces, names, "loss"), axis, "sampled")
    norms = (measured_norms(each.norms) for each in traces)
    yield plot("Gradient norm", list(map(Curve.of, names, norms)), axis)
    rates = _curves(traces, names, "learning_rate")
    if len({x for each in rates for x in each.values[~np.isnan(each.values)]}) > 1:
        yield plot("Learning rate", rates, axis, "sampled", linear=True)


def _curves(
    traces: Sequence[Trace], names: Sequence[str], measure: str, module: str | None = None
) -> list[Curve]:
    curves = []
    for name, trace in zip(names, traces, strict=False):
        at = trace.column(measure, 0 if module is None else trace.modules.index(module))
        values = (sample[at] for sample in trace.samples)
        curves.append(Curve.of(name, dict(zip(trace.steps, values, strict=True))))
    return curves
