"""Layers' histories as a table of small plots."""

from collections import Counter
from collections.abc import Callable, Sequence

from gradaudit_auditor.queries import Document
from gradaudit_cli.render.explanation import sparkline
from gradaudit_cli.render.text import plain
from gradaudit_cli.render.trials import short_trial_name, trial_name

_BARS = 16
_MEASURES = ("weight_norm", "gradient_norm", "update_ratio")


def layer_lines(layers: Sequence[Document], models: Sequence[Document]) -> list[str]:
    """`models` are the histories of all the models, if there are several."""
    short, whole = _names(models, short_trial_name), _names(models, trial_name)
    rows = [["MODEL", "MODULE", *(name.upper().replace("_", " ") for name in _MEASURES)]]
    for layer in layers:
        names = (
            plain(short.get(layer["model"], layer["model"])),
            plain(layer["module"]) or "(root)",
        )
        rows.append([*names, *(_plot(layer[m]) for m in _MEASURES)])
    rows = rows if models else [row[1:] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    of_model = {layer["model"]: layer for layer in layers}
    for key in filter(of_model.get, whole | of_model):
        layer = of_model[key]
        steps = f"steps {layer['steps'][0]:,} to {layer['steps'][-1]:,}"
        lines += ["", f"{plain(whole.get(key, key))}: {steps}" if models else steps]
        lines += [
            f"{name.replace('_', ' '):<15}{_plot(layer[name])}"
            for name in ("loss", "learning_rate", "loss_scale")
            if any(each is not None for each in layer[name])
        ]
    return lines


def _names(models: Sequence[Document], name: Callable[[str, Document], str]) -> dict[str, str]:
    """By key. The key itself stands for a model that has no name of its own."""
    named = {x["model"]: x["trial"] and name(x["class_name"], x["trial"]) for x in models}
    counts = Counter(named.values())
    return {key: each if each and counts[each] == 1 else key for key, each in named.items()}


def _plot(values: Sequence[float | None]) -> str:
    """Evenly chosen samples, and the last known value."""
    count = min(_BARS, len(values))
    chosen = [values[round(at * (len(values) - 1) / max(1, count - 1))] for at in range(count)]
    last = next((each for each in reversed(values) if each is not None), None)
    return sparkline(chosen) + ("" if last is None else f" {last:.3g}")
