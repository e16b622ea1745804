"""Layers' histories as a table of small plots."""

from collections.abc import Sequence

from gradaudit_auditor.queries import Document
from gradaudit_cli.render.explanation import sparkline
from gradaudit_cli.render.text import plain

_BARS = 16
_MEASURES = ("weight_norm", "gradient_norm", "update_ratio")


def layer_lines(layers: Sequence[Document]) -> list[str]:
    rows = [["MODULE", *(name.upper().replace("_", " ") for name in _MEASURES)]]
    for layer in layers:
        rows.append([plain(layer["module"]) or "(root)", *(_plot(layer[m]) for m in _MEASURES)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    first = layers[0]
    return [
        *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
        "",
        f"steps {first['steps'][0]:,} to {first['steps'][-1]:,}",
        *(
            f"{name.replace('_', ' '):<15}{_plot(first[name])}"
            for name in ("loss", "learning_rate", "loss_scale")
            if any(each is not None for each in first[name])
        ),
    ]


def _plot(values: Sequence[float | None]) -> str:
    """Evenly chosen samples, and the last known value."""
    count = min(_BARS, len(values))
    chosen = [values[round(at * (len(values) - 1) / max(1, count - 1))] for at in range(count)]
    last = next((each for each in reversed(values) if each is not None), None)
    return sparkline(chosen) + ("" if last is None else f" {last:.3g}")
