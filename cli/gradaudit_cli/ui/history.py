"""A model's history as arrays, and the part of a run that a page looks at."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from gradaudit_auditor.correlate.layers import MEASURES, OF_THE_MODEL
from gradaudit_auditor.queries import Document
from gradaudit_cli.norm_points import measured_norms, norm_points
from gradaudit_cli.step_numbers import StepNumbers

Numbers = NDArray[np.float64]

# How many samples are judged together, so that one noisy step does not rank a layer.
_LATEST_SAMPLES = {"weight_norm": 1, "gradient_norm": 3, "update_ratio": 3}
# A value of 0 lies this many doublings below any level.
_FLOOR = -30.0


@dataclass(frozen=True, slots=True)
class Span:
    first: int
    last: int

    def percent(self, step: float) -> float:
        return round(100 * (step - self.first) / (self.last - self.first), 3)


class History:
    """Steps have the script's own numbers. What is not known is NaN."""

    def __init__(self, document: Document) -> None:
        self.attempt: str = document["attempt"]
        self.attempt_number: int = document["attempt_number"]
        self.model: str = document["model"]
        self.class_name: str | None = document["class_name"]
        # Gives the script's number for one of the attempt's steps.
        self.number = StepNumbers.of(document)

        layers = document["layers"] or {"modules": [], "steps": [], "numbers": ""}
        self.modules: list[str] = layers["modules"]
        self.steps: Numbers = np.array(list(map(self.number, layers["steps"])), float)
        split = len(MEASURES) * len(self.modules)
        packed = np.frombuffer(base64.b64decode(layers["numbers"]), "<f4")
        numbers = np.where(np.isfinite(packed), packed, np.nan).astype(float)
        numbers = numbers.reshape(len(self.steps), split + len(OF_THE_MODEL)).T
        # By layer, and then by sample.
        self.of_layers = {
            name: numbers[at : split : len(MEASURES)] for at, name in enumerate(MEASURES)
        }
        self.of_model = dict(zip(OF_THE_MODEL, numbers[split:], strict=True))

        # Of each so many steps, the least and the greatest gradient norm are kept.
        self.norm_width: int = document["norms"]["width"] if document["norms"] else 1
        self.norms = measured_norms(norm_points(document, self.number))

    @property
    def first_step(self) -> int:
        return int(self.number(0))

    @cached_property
    def last_step(self) -> int:
        return int(max([self.first_step, *self.steps[-1:], *self.norms]))

    def inside(self, module: str) -> list[int]:
        """The layers that are this module or part of it."""
        return [at for at, name in enumerate(self.modules) if is_inside(name, module)]

    def doublings(self, measure: str) -> Numbers:
        """How far each layer lies above its own earlier level: the median of its older samples."""
        values = self.of_layers[measure]
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = np.log2(np.where(values > 0, values, np.nan))
        level = _median(logs[:, : (len(self.steps) + 1) // 2])[:, None]
        return np.where((values == 0) & ~np.isnan(level), _FLOOR, logs - level)

    def latest(self, measure: str, span: Span) -> Numbers:
        """Each layer's doublings at the end of the span, in the last samples that know any."""
        doublings = self.doublings(measure)
        known = (self.steps <= span.last) & ~np.isnan(doublings).all(axis=0)
        return _median(doublings[:, known][:, -_LATEST_SAMPLES[measure] :])


def is_inside(name: str, module: str) -> bool:
    return name == module or name.startswith(f"{module}.")


def overlap(one: str, other: str) -> bool:
    return is_inside(one, other) or is_inside(other, one)


def furthest_first(latest: Numbers, among: Sequence[int]) -> list[int]:
    """These layers, by how far they have moved otherwise than most layers have."""
    apart = np.nan_to_num(np.abs(latest - _median(latest[None, :])), nan=-1)
    return sorted(among, key=lambda at: -apart[at])


def _median(rows: Numbers) -> Numbers:
    if not rows.shape[1]:
        return np.full(len(rows), np.nan)
    # NaN sorts last. `nanmedian` would warn of each row that has nothing else.
    ordered, known = np.sort(rows, axis=1), np.count_nonzero(~np.isnan(rows), axis=1)
    middle: Numbers = ordered[np.arange(len(rows)), np.maximum(known - 1, 0) // 2]
    return middle
