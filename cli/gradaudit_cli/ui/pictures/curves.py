"""Curves over steps. The drawing has no text, so it can stretch to any width and take any theme."""

import io
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from gradaudit_cli.ui.history import Numbers
from gradaudit_cli.ui.pictures.steps import StepAxis, Tick

# As many as the style sheet has colours for.
MOST_CURVES = 6
_LOGARITHMIC_FROM = 20
_SIZE_INCHES = (10, 3)
_DOTTED_UP_TO = 64
# Matplotlib is not safe in threads.
_DRAWING = threading.Lock()


@dataclass(frozen=True, slots=True)
class Curve:
    name: str
    steps: Numbers
    values: Numbers
    # With it, each point stands for a range of values, from this one to `values`.
    low: Numbers | None = None

    def cut(self, axis: StepAxis) -> "Curve":
        """With one point on either side, so that the line reaches the edges."""
        start = max(0, int(np.searchsorted(self.steps, axis.span.first, "right")) - 1)
        part = slice(start, int(np.searchsorted(self.steps, axis.span.last)) + 1)
        if not ((self.steps >= axis.span.first).any() and (self.steps <= axis.span.last).any()):
            part = slice(0)
        low = None if self.low is None else self.low[part]
        return Curve(self.name, self.steps[part], self.values[part], low)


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
    title: str, curves: Sequence[Curve], axis: StepAxis, remark: str = "", *, linear: bool = False
) -> Plot | None:
    """The curves share their steps. None if no value is known."""
    curves = [each.cut(axis) for each in curves[:MOST_CURVES]]
    if not (curves := [each for each in curves if not np.isnan(each.values).all()]):
        return None
    values = np.concatenate(
        [x for each in curves for x in (each.values, each.low) if x is not None]
    )
    least, most = float(np.nanmin(values)), float(np.nanmax(values))
    logarithmic = not linear and least > 0 and most > _LOGARITHMIC_FROM * least
    with _DRAWING:
        figure = Figure(_SIZE_INCHES, frameon=False)
        axes = figure.add_axes((0, 0, 1, 1), xlim=(axis.span.first, axis.span.last))
        axes.set_axis_off()
        ticks = _scale(axes, least, most, logarithmic)
        for number, curve in reversed(list(enumerate(curves))):
            _draw(axes, curve, number)
        drawing = _svg(figure)
    first = curves[0]
    last = np.flatnonzero(~np.isnan(first.values))[-1]
    latest = (f"{first.values[last]:.4g}", f"{first.steps[last]:,.0f}")
    return Plot(
        title=title,
        remark=", ".join(filter(None, (remark, "log scale" if logarithmic else ""))),
        axis=axis,
        drawing=drawing,
        ticks=ticks,
        names=[each.name for each in curves if each.name],
        latest=latest if len(curves) == 1 else None,
        description=f"{title} by step, from {least:.3g} to {most:.3g}",
        readings=_readings(curves, axis),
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


def _draw(axes: Axes, curve: Curve, number: int) -> None:
    """The style sheet finds each mark by its id, and colours it."""
    steps, values = curve.steps, curve.values
    if curve.low is not None:
        # Up and down from point to point, which fills the range and leaves its gaps open.
        zigzag = np.stack([curve.low, values], axis=1).ravel()
        axes.plot(steps.repeat(2), zigzag, gid=f"range-{number}", clip_on=False)
    axes.plot(steps, values, gid=f"line-{number}", clip_on=False)
    # A stretched circle would be an ellipse, so a dot is a line of no length with round ends.
    known = np.pad(~np.isnan(values), 1)
    dotted = known[1:-1] & ((len(steps) <= _DOTTED_UP_TO) | ~(known[:-2] | known[2:]))
    if dotted.any():
        xs, ys = (np.outer(each[dotted], [1, 1, np.nan]).ravel() for each in (steps, values))
        (dots,) = axes.plot(xs, ys, gid=f"dots-{number}", clip_on=False)
        dots.get_path().should_simplify = False


def _svg(figure: Figure) -> Markup:
    """The marks alone, with classes for ids, since a page has several plots."""
    figure.savefig(text := io.StringIO(), format="svg")
    found = re.findall(r'<g id="(line|range|dots)-(\d)">\s*<path d="([^"]*)"', text.getvalue())
    paths = (f'<path class="{kind} c{n}" d="{" ".join(d.split())}"/>' for kind, n, d in found)
    width, height = (72 * each for each in _SIZE_INCHES)
    box = f'viewBox="0 0 {width} {height}" preserveAspectRatio="none"'
    return Markup(f'<svg {box} aria-hidden="true">{"".join(paths)}</svg>')


def _readings(curves: Sequence[Curve], axis: StepAxis) -> list[tuple[float, str]]:
    found = []
    for at, step in enumerate(curves[0].steps.tolist()):
        known = [each for each in curves if not np.isnan(each.values[at])]
        if known and axis.span.first <= step <= axis.span.last:
            values = (f"{each.name} {each.values[at]:.4g}".lstrip() for each in known)
            found.append((axis.span.percent(step), "\n".join([f"step {step:,.0f}", *values])))
    return found
