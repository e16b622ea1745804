"""What the pages of a run and of a layer share: one model's history, over a span of steps."""

from collections.abc import Sequence
from dataclasses import dataclass

from gradaudit_auditor.errors import NotFoundError
from gradaudit_auditor.history import first_cause
from gradaudit_auditor.queries import Document, Queries
from gradaudit_cli.render.trials import trial_name
from gradaudit_cli.ui.history import History, furthest_first, is_inside, overlap
from gradaudit_cli.ui.layer_names import without_common_start
from gradaudit_cli.ui.pictures.curves import Curve, Plot, plot
from gradaudit_cli.ui.pictures.steps import StepAxis
from gradaudit_cli.ui.visit import Visit
from gradaudit_protos.kinds import DECLARED, KINDS

# The newest so many incidents of a run are marked.
MARKED = 200
MEASURE_NAMES = {
    "weight_norm": "Weight norm",
    "gradient_norm": "Gradient norm",
    "update_ratio": "Update ratio",
}
_MOST_ATTEMPT_TABS = 40


@dataclass(frozen=True, slots=True)
class Timeline:
    run: Document
    # The run's newest and its errors, of any attempt, and those of the model that is shown.
    incidents: list[Document]
    own: list[Document]
    # Of each model of the attempt, and of the chosen one.
    histories: list[Document]
    history: History | None
    axis: StepAxis
    # The parameters that lead to this view again. Without a zoom, it goes on to a new attempt.
    kept: dict[str, object]

    @classmethod
    def of(cls, visit: Visit) -> "Timeline":
        run, attempt, model = visit.run(), visit.text("attempt"), visit.exact("model")
        incidents = newest_and_errors(run, visit.queries, MARKED)
        histories = visit.queries.history(run["id"], attempt)
        if attempt and not histories and not visit.queries.ranks(run["id"], attempt):
            raise NotFoundError(f"run {run['name']} has no attempt {attempt!r}")
        if model is not None and histories and model not in (each["model"] for each in histories):
            raise NotFoundError(f"this attempt of run {run['name']} has no model {model!r}")
        chosen = choose_history(histories, incidents, model=model, module=visit.exact("module"))
        history = History(chosen) if chosen else None
        own = [each for each in incidents if chosen and concerns(each, chosen)]
        kept = {"run": run["id"], "attempt": attempt or None, "model": model, **visit.zoom()}
        if history is None:
            return cls(run, incidents, own, histories, None, StepAxis.of(visit.span(0, 1)), kept)
        if len(histories) > 1:
            kept["model"] = history.model
        steps = (step for each in own for step in (each["step"], each["last_step"]) if step)
        span = visit.span(
            history.first_step, int(max([history.last_step, *map(history.number, steps)]))
        )
        return cls(
            run, incidents, own, histories, history, StepAxis.of(span, own, history.number), kept
        )

    @property
    def pinned(self) -> dict[str, object]:
        """Like `kept`, and it shows this attempt and model whatever the run does later."""
        if self.history is None:
            return self.kept
        return self.kept | {"attempt": self.history.attempt, "model": self.history.model}

    @property
    def attempt_numbers(self) -> range:
        return range(1, self.run["attempts"] + 1)[-_MOST_ATTEMPT_TABS:]

    @property
    def models(self) -> list[tuple[str, str, bool]]:
        """Each model's key, its name, and whether something is wrong with it."""
        names = [
            trial_name(each["class_name"], each["trial"])
            if each["trial"]
            else each["class_name"] or "Model"
            for each in self.histories
        ]
        return [
            (
                each["model"],
                f"{name} {names[:at].count(name) + 1}" if names.count(name) > 1 else name,
                bool(_incidents_of(each, self.incidents) or self._near_limit(each)),
            )
            for at, (each, name) in enumerate(zip(self.histories, names, strict=True))
        ]

    @property
    def near_limit(self) -> list[Document]:
        """The layers of the model shown that head for their limit now."""
        shown = (x for x in self.histories if self.history and x["model"] == self.history.model)
        return [near for each in shown for near in self._near_limit(each)]

    def _near_limit(self, history: Document) -> list[Document]:
        current = self.run["near_limit"] and history["attempt"] == self.run["attempt"]
        return _last_near_limit(history) if current else []


def choose_history(
    histories: Sequence[Document],
    incidents: Sequence[Document],
    *,
    model: str | None = None,
    module: str | None = None,
) -> Document | None:
    """That model's, else one that has the module. Among those, the one that went wrong."""

    def fit(each: Document) -> tuple[bool, ...]:
        modules = each["layers"]["modules"] if each["layers"] else []
        own = _incidents_of(each, incidents)
        named = [x["module"] for x in (*(x["onset"] for x in own), *_last_near_limit(each)) if x]
        return (
            each["model"] == model,
            module is not None and any(is_inside(name, module) for name in modules),
            any(module is None or overlap(name, module) for name in named),
            any(x["severity"] == "error" for x in own),
            bool(own),
            bool(modules),
        )

    return max(histories, key=fit, default=None)


def concerns(incident: Document, history: Document) -> bool:
    """An incident that an older release stored names its model by class alone."""
    if incident["model_key"]:
        same_model = incident["model_key"] == history["model"]
    else:
        same_model = len({incident["model"], history["class_name"]} - {None}) < 2
    return bool(same_model and incident["attempt"] == history["attempt"])


def _incidents_of(history: Document, incidents: Sequence[Document]) -> list[Document]:
    return [each for each in incidents if each["severity"] != "info" and concerns(each, history)]


def _last_near_limit(history: Document) -> list[Document]:
    return list((history["layers"] or {}).get("near_limit", ()))


def newest_and_errors(run: Document, queries: Queries, limit: int) -> list[Document]:
    """Newest first. However many warnings follow an error, they must not hide it."""
    found = {
        each["id"]: each for each in queries.incidents(run_id=run["id"], limit=limit).incidents
    }
    errors = sum(each["severity"] == "error" for each in found.values())
    # Queries select by kind, and a warning's kind may also be an error's.
    for kind in sorted(KINDS, key=lambda name: DECLARED[name].severity != "error"):
        if errors >= min(run["errors"], limit):
            break
        for each in queries.incidents(run_id=run["id"], kind=kind, limit=limit).incidents:
            if each["severity"] == "error" and each["id"] not in found:
                found[each["id"]] = each
                errors += 1
    return sorted(found.values(), key=lambda each: each["time"] or "", reverse=True)


def gravest(run: Document, incidents: Sequence[Document]) -> Document | None:
    """Of a run's incidents, newest first, the one to read first."""

    def order(each: Document) -> tuple[bool, ...]:
        poisoner = each["id"] == (run["poisoned"] or {}).get("incident")
        return bool(each["acknowledged"]), not poisoner, each["severity"] != "error"

    worst = min((each for each in incidents if each["severity"] != "info"), key=order, default=None)
    return worst and first_cause(worst, {x["id"]: x for x in incidents if not x["acknowledged"]})


def layer_plot(history: History, module: str, measure: str, axis: StepAxis) -> Plot | None:
    """The layers of a module. Of many, those whose weights have moved furthest."""
    latest = history.latest("weight_norm", axis.span)
    layers = furthest_first(latest, history.inside(module))
    curves = [
        Curve(history.modules[at] or "(root)", history.steps, history.of_layers[measure][at])
        for at in layers
    ]
    return plot(MEASURE_NAMES[measure], curves, axis, shorten=without_common_start)
