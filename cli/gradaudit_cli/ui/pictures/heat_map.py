"""Layers by steps, each layer coloured by how far it lies from its own earlier level."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.image import imsave

from gradaudit_cli.ui.history import History, Numbers, Span, furthest_first

_COLUMNS = 720
# Up to the first number each row has its name. Beyond the second, neighbours share a row.
_NAMED_ROWS, _MOST_ROWS = 32, 160
_ROWS_BETWEEN_NAMES = 6
_LISTED = 5
# The doublings at which colour is full: at least the first, and at most the second. A weight's
# norm is steady, and the others are noisy.
_FULL_COLOUR = {"weight_norm": (1, 3), "gradient_norm": (3, 6), "update_ratio": (3, 6)}
# The middle is transparent, so one picture serves a light and a dark page.
_STOPS = [
    (0.0, "#2563ebff"),
    (0.499, "#3b9df500"),
    (0.501, "#f5a62300"),
    (0.75, "#f7861fc8"),
    (1.0, "#e5263cff"),
]
_COLOURS = LinearSegmentedColormap.from_list("doublings", _STOPS).with_extremes(bad="#8888884d")


@dataclass(frozen=True, slots=True)
class Row:
    # Of the layers in this row, the one that has moved furthest.
    module: str
    text: str
    named: bool
    stands_out: bool


@dataclass(frozen=True, slots=True)
class HeatMap:
    # A PNG, as a `data:` address.
    image: str
    rows: list[Row]
    layers: int
    longest_name: int
    # Whether there are too many rows to name each.
    thin: bool
    # The ratio at which colour is full, and the colours as a CSS gradient's stops.
    full: int
    gradient: str
    # The layers that have moved furthest, each with how far.
    furthest: list[tuple[str, str]]


def heat_map(history: History, measure: str, span: Span, layers: Sequence[int]) -> HeatMap:
    doublings = history.doublings(measure)
    latest = history.latest(measure, span)
    least, most = _FULL_COLOUR[measure]
    full = math.ceil(np.clip(np.abs(np.nan_to_num(doublings)).max(), least, most))
    ranking = furthest_first(latest, layers)
    place = {layer: at for at, layer in enumerate(ranking)}
    size = math.ceil(len(layers) / _MOST_ROWS)
    groups = [list(layers[at : at + size]) for at in range(0, len(layers), size)]
    leaders = [min(group, key=place.__getitem__) for group in groups]
    out = {layer for layer in ranking[:_LISTED] if abs(latest[layer]) >= full / 2}
    named = _named_rows([place[each] if each in out else None for each in leaders])
    rows = [
        Row(
            module=history.modules[leader],
            text=times(latest[leader]) + (f", the furthest of {len(group)} layers" * (size > 1)),
            named=at in named,
            stands_out=leader in out,
        )
        for at, (group, leader) in enumerate(zip(groups, leaders, strict=True))
    ]
    cells = np.stack([_extreme(doublings[group]) for group in groups])
    png = io.BytesIO()
    imsave(png, _raster(cells, history.steps, span), -full, full, _COLOURS, "png")
    return HeatMap(
        image=f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}",
        rows=rows,
        layers=len(layers),
        longest_name=max(len(row.module) for row in rows),
        thin=len(rows) > _NAMED_ROWS,
        full=2**full,
        gradient=", ".join(f"{colour} {at:.1%}" for at, colour in _STOPS),
        furthest=[(history.modules[at], times(latest[at])) for at in ranking[:_LISTED]],
    )


def times(doublings: float) -> str:
    if math.isnan(doublings):
        return "not known"
    return f"{2**doublings if doublings > -30 else 0:.3g} times its earlier level"


def _named_rows(places: Sequence[int | None]) -> set[int]:
    """Those that stand out come first, by their place, and then others as there is room."""
    if len(places) <= _NAMED_ROWS:
        return set(range(len(places)))
    wanted = [at for _, at in sorted((x, at) for at, x in enumerate(places) if x is not None)]
    named: set[int] = set()
    for at in (*wanted, *range(1, len(places), 2 * _ROWS_BETWEEN_NAMES)):
        if all(abs(at - other) >= _ROWS_BETWEEN_NAMES for other in named):
            named.add(at)
    return named


def _extreme(rows: Numbers) -> Numbers:
    """In each column, the value furthest from 0. A mean would hide one layer among many."""
    furthest = np.nan_to_num(np.abs(rows), nan=-1).argmax(axis=0)
    values: Numbers = rows[furthest, np.arange(rows.shape[1])]
    return values


def _raster(cells: Numbers, steps: Numbers, span: Span) -> Numbers:
    """A sample holds until the next, and the last one for as long as the one before it."""
    edges = np.linspace(span.first, span.last, _COLUMNS + 1)
    starts = np.searchsorted(steps, edges[:-1], "right") - 1
    raster = cells[:, starts.clip(0)]
    end = steps[-1] + (steps[-1] - steps[-2] if len(steps) > 1 else 1)
    raster[:, (starts < 0) | (edges[:-1] > end)] = np.nan
    # Samples that lie closer together than pixels must still show.
    for sample, column in enumerate((np.searchsorted(edges, steps) - 1).tolist()):
        if 0 <= column < _COLUMNS:
            raster[:, column] = _extreme(np.stack([raster[:, column], cells[:, sample]]))
    return raster
