"""Layers' histories as a table of small plots."""

from collections.abc import Sequence

from gradaudit_auditor.queries import Document
from gradaudit_cli.render.explanation import sparkline
from gradaudit_cli.render.text import plain

_BARS = 16
_MEASURES = ("weight_norm", "gradient_norm", "update_ratio")


def layer_lines(layers: Sequence[Document], *, several_models: bool) -> list[str]:
    """Several models are told apart by their keys, since they may be of one class."""
    rows = [["MODEL", "MODULE", *(name.upper().replace("_", " ") for name in _MEASURES)]]
    for layer in layers:
        names = (plain(layer["model"]), plain(layer["module"]) or "(root)")
        rows.append([*names, *(_plot(layer[m]) for m in _MEASURES)])
    rows = rows if several_models else [row[1:] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    for key, layer in {layer["model"]: layer for layer in layers}.items():
        steps = f"steps {layer['steps'][0]:,} to {layer['steps'][-1]:,}"
        lines += ["", f"{plain(key)}: {steps}" if several_models else steps]
        lines += [
            f"{name.replace('_', ' '):<15}{_plot(layer[name])}"
            for name in ("loss", "learning_rate", "loss_scale")
            if any(each is not None for each in layer[name])
        ]
    return lines


def _plot(values: Sequence[float | None]) -> str:
    """Evenly chosen samples, and the last known value."""
    count = min(_BARS, len(values))
    chosen = [values[round(at * (len(values) - 1) / max(1, count - 1))] for at in range(count)]
    last = next((each for each in reversed(values) if each is not None), None)
    return sparkline(chosen) + ("" if last is None else f" {last:.3g}")
