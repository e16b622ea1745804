"""Curves over steps. The drawing has no text, so it can stretch to any width and take any theme."""

import io
import math
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from gradaudit_cli.ui.history import Numbers, Span
from gradaudit_cli.ui.pictures.steps import StepAxis, Tick

# As many as the style sheet has colours for.
MOST_CURVES = 6
_LOGARITHMIC_FROM = 20
_SIZE_INCHES = (10, 3)
_DOTTED_UP_TO = 64
# A line would claim values for the steps between two points. So it joins steps that follow each
# other, and in a view of over this many steps also points within this share of its width.
_CLOSE_VIEW, _JOINED_SHARE = 100, 0.1
_VISIBLE_SHARE = 0.01
# Matplotlib is not safe in threads.
_DRAWING = threading.Lock()


@dataclass(frozen=True, slots=True)
class Curve:
    name: str
    steps: Numbers
    values: Numbers

    @classmethod
    def of(cls, name: str, by_step: Mapping[float, float]) -> "Curve":
        values = np.array(list(by_step.values()), float)
        return cls(name, np.array(list(by_step), float), np.where(np.isinf(values), np.nan, values))

    def cut(self, axis: StepAxis) -> "Curve":
        shown = (self.steps >= axis.span.first) & (self.steps <= axis.span.last)
        return Curve(self.name, self.steps[shown], self.values[shown])


@dataclass(frozen=True, slots=True)
class Plot:
    title: str
    remark: str
    axis: StepAxis
    drawing: Markup
    ticks: list[Tick]
    names: list[str]
    # A lone curve's last finite value, and its step.
    latest: tuple[str, str] | None
    # The whole in words, for those who cannot see it.
    description: str
    # The place and the text of each point, for the pointer and the arrow keys.
    readings: list[tuple[float, str]]


def plot(
    title: str,
    curves: Sequence[Curve],
    axis: StepAxis,
    remark: str = "",
    *,
    linear: bool = False,
    shorten: Callable[[Sequence[str]], list[str]] = list,
) -> Plot | None:
    """None if no value is known in these steps. `shorten` makes long names fit."""
    curves = [each.cut(axis) for each in curves[:MOST_CURVES]]
    if not (known := [each for each in curves if not np.isnan(each.values).all()]):
        return None
    values = np.concatenate([each.values for each in known])
    least, most = float(np.nanmin(values)), float(np.nanmax(values))
    logarithmic = not linear and least > 0 and most > _LOGARITHMIC_FROM * least
    with _DRAWING:
        figure = Figure(_SIZE_INCHES, frameon=False)
        axes = figure.add_axes((0, 0, 1, 1), xlim=(axis.span.first, axis.span.last))
        axes.set_axis_off()
        ticks = _scale(axes, least, most, logarithmic)
        for number, curve in reversed(list(enumerate(curves))):
            _draw(axes, curve, number, axis)
        drawing = _svg(figure)
    first, names = known[0], shorten([each.name for each in curves])
    last = np.flatnonzero(~np.isnan(first.values))[-1]
    latest = (f"{first.values[last]:.4g}", f"{int(first.steps[last]):,}")
    return Plot(
        title=title,
        remark=", ".join(filter(None, (remark, "log scale" if logarithmic else ""))),
        axis=axis,
        drawing=drawing,
        ticks=ticks,
        names=[name or each.name for name, each in zip(names, curves, strict=True) if each.name],
        latest=latest if len(curves) == 1 else None,
        description=f"{title} by step, from {least:.3g} to {most:.3g}",
        readings=_readings(curves, names, axis.span),
    )


def _scale(axes: Axes, least: float, most: float, logarithmic: bool) -> list[Tick]:
    if logarithmic:
        margin = (most / least) ** 0.06
        axes.set(yscale="log", ylim=(least / margin, most * margin))
        locator: LogLocator | MaxNLocator = LogLocator(
            subs=(1, 3) if most < 300 * least else (1,), numticks=6
        )
    else:
        # A flat curve must not be stretched to look wild.
        margin = max(0.08 * (most - least), 0.03 * abs(most)) or 1
        axes.set(ylim=(least - margin, most + margin))
        locator = MaxNLocator(4, steps=[1, 2, 5, 10])
    bottom, top = axes.get_ylim()
    height = axes.transScale + axes.transLimits
    return [
        Tick(round(100 * float(height.transform((0, value))[1]), 2), _label(value))
        for value in locator.tick_values(bottom, top)
        if bottom <= value <= top
    ]


def _label(value: float) -> str:
    return re.sub(r"e\+?(-?)0?", r"e\1", f"{value + 0.0:.4g}")


def _draw(axes: Axes, curve: Curve, number: int, axis: StepAxis) -> None:
    """The style sheet finds each mark by its id, and colours it."""
    breaks = _breaks(curve.steps, axis)
    steps, values = (np.insert(each, breaks, np.nan) for each in (curve.steps, curve.values))
    axes.plot(steps, values, gid=f"line-{number}", clip_on=False)
    # A stretched circle would be an ellipse, so a dot is a line of no length with round ends.
    known = np.pad(~np.isnan(values), 1)
    dotted = known[1:-1] & ((len(curve.steps) <= _DOTTED_UP_TO) | ~(known[:-2] | known[2:]))
    if dotted.any():
        xs, ys = (np.outer(each[dotted], [1, 1, np.nan]).ravel() for each in (steps, values))
        (dots,) = axes.plot(xs, ys, gid=f"dots-{number}", clip_on=False)
        dots.get_path().should_simplify = False


def _breaks(steps: Numbers, axis: StepAxis) -> list[int]:
    """The points that are not joined to the one before, since a line would mislead."""
    width, gaps = axis.span.last - axis.span.first, np.diff(steps)
    wide = gaps > (_JOINED_SHARE * width if width > _CLOSE_VIEW else 1)
    # Across a fault, a line would seem to rise before it.
    faults = sorted(x.percent for x in axis.marks if x.style in ("error", "warning", "parting"))
    crossing = np.diff(np.searchsorted(faults, list(map(axis.span.percent, steps)), "right")) > 0
    visible = gaps > max(1, _VISIBLE_SHARE * width)
    return [int(at) + 1 for at in np.flatnonzero(wide | (crossing & visible))]


def _svg(figure: Figure) -> Markup:
    """The marks alone, with classes for ids, since a page has several plots."""
    figure.savefig(text := io.StringIO(), format="svg")
    found = re.findall(r'<g id="(line|dots)-(\d)">\s*<path d="([^"]*)"', text.getvalue())
    paths = (f'<path class="{kind} c{n}" d="{" ".join(d.split())}"/>' for kind, n, d in found)
    width, height = (72 * each for each in _SIZE_INCHES)
    box = f'viewBox="0 0 {width} {height}" preserveAspectRatio="none"'
    return Markup(f'<svg {box} aria-hidden="true">{"".join(paths)}</svg>')


def _readings(curves: Sequence[Curve], names: Sequence[str], span: Span) -> list[tuple[float, str]]:
    by_step = defaultdict(list)
    for name, curve in zip(names, curves, strict=True):
        for step, value in zip(curve.steps.tolist(), curve.values.tolist(), strict=True):
            if not math.isnan(value):
                by_step[step].append(f"{name} {value:.4g}".lstrip())
    return [
        (span.percent(step), "\n".join([f"step {int(step):,}", *by_step[step]]))
        for step in sorted(by_step)
    ]
