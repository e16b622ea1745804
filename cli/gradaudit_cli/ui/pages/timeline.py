"""What the pages of a run and of a layer share: one model's history, over a span of steps."""

from collections.abc import Sequence
from dataclasses import dataclass

from gradaudit_auditor.errors import BadRequestError
from gradaudit_auditor.queries import Document, Queries
from gradaudit_cli.ui.history import History, Span, furthest_first, is_inside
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


@dataclass(frozen=True, slots=True)
class Timeline:
    run: Document
    # The run's newest and its errors, of any attempt.
    incidents: list[Document]
    # Of each model of the attempt, and of the chosen one.
    histories: list[Document]
    history: History | None
    axis: StepAxis
    # The parameters that lead to this view again.
    kept: dict[str, object]

    @classmethod
    def of(cls, visit: Visit) -> "Timeline":
        run, attempt, model = visit.run(), visit.text("attempt"), visit.parameters.get("model")
        incidents = newest_and_errors(run, visit.queries, MARKED)
        histories = visit.queries.history(run["id"], attempt)
        chosen = choose_history(histories, model=model, module=visit.parameters.get("module"))
        own = [each for each in incidents if chosen and concerns(each, chosen)]
        steps = (step for each in own for step in (each["step"], each["last_step"]))
        first, last = visit.number("from"), visit.number("to")
        end = max([chosen.last_step if chosen else 0, *filter(None, steps), (first or 0) + 1])
        if last is not None and last <= (first or 0):
            raise BadRequestError("the last step to show must come after the first")
        kept = {"run": run["id"], "attempt": attempt or None, "model": model}
        axis = StepAxis.of(Span(first or 0, last or end), own)
        return cls(run, incidents, histories, chosen, axis, kept | {"from": first, "to": last})

    @property
    def live(self) -> bool:
        """A lost run may only have lost its auditor for a while."""
        return self.run["state"] in ("running", "lost")

    @property
    def attempts(self) -> list[tuple[int, str]]:
        """The number and the id of the latest attempt, and of those with incidents."""
        known = {each["attempt_number"]: each["attempt"] for each in self.incidents}
        known |= {each["attempt_number"]: each["attempt"] for each in self.histories}
        known[self.run["attempts"]] = self.run["attempt"]
        return sorted((number, id) for number, id in known.items() if number)

    @property
    def renumbered(self) -> list[int] | None:
        """A step and the script's number for it, if the two differ."""
        pairs = self.history.global_steps[-1:] if self.history else []
        return next((pair for pair in pairs if pair[0] != pair[1]), None)


def choose_history(
    histories: Sequence[Document], *, model: str | None = None, module: str | None = None
) -> History | None:
    """That model's, else the first that has the module, else the first that has layers."""

    def misfit(each: Document) -> tuple[bool, bool, bool]:
        modules = each["layers"]["modules"] if each["layers"] else []
        holds = module is not None and any(is_inside(name, module) for name in modules)
        return each["model"] != model, not holds, not modules

    return History(min(histories, key=misfit)) if histories else None


def concerns(incident: Document, history: History) -> bool:
    """An incident names its model by class alone."""
    classes = {incident["model"], history.class_name} - {None}
    return bool(incident["attempt"] == history.attempt and len(classes) < 2)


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

    return min((each for each in incidents if each["severity"] != "info"), key=order, default=None)


def layer_plot(history: History, module: str, measure: str, axis: StepAxis) -> Plot | None:
    """The layers of a module. Of many, those whose weights have moved furthest."""
    latest = history.latest("weight_norm", axis.span)
    layers = furthest_first(latest, history.inside(module))
    curves = [
        Curve(history.modules[at] or "(root)", history.steps, history.of_layers[measure][at])
        for at in layers
    ]
    return plot(MEASURE_NAMES[measure], curves, axis)
