"""One model's history over a run's attempts, on the script's own step numbers."""

import base64
import sys
from array import array
from dataclasses import dataclass, replace

from gradaudit_auditor.correlate.layers import MEASURES, OF_THE_MODEL
from gradaudit_auditor.queries import Document, Queries
from gradaudit_cli.norm_points import NormPoint, norm_points
from gradaudit_cli.step_numbers import StepNumbers

_MOST_ATTEMPTS = 50


@dataclass(frozen=True, kw_only=True, slots=True)
class Trace:
    key: str
    modules: list[str]
    # The sampled steps, and for each the numbers that `column` finds.
    steps: list[float]
    samples: "list[array[float]]"
    # Those of `steps` at which an attempt began.
    starts: list[float]
    norms: list[NormPoint]
    # What has been added to the script's numbers, to line it up with another run.
    moved_by: float = 0

    @classmethod
    def of(cls, history: Document) -> "Trace":
        layers, number = history["layers"], StepNumbers.of(history)
        numbers = array("f", base64.b64decode(layers["numbers"]))
        if sys.byteorder == "big":
            numbers.byteswap()
        width = len(numbers) // len(layers["steps"])
        return cls(
            key=history["model"],
            modules=layers["modules"],
            steps=list(map(number, layers["steps"])),
            samples=[numbers[at : at + width] for at in range(0, len(numbers), width)],
            starts=[number(layers["steps"][0])],
            norms=norm_points(history, number),
        )

    @property
    def last_step(self) -> float:
        return max([self.steps[-1], *(each.last_step for each in self.norms[-1:])])

    def column(self, measure: str, layer: int = 0) -> int:
        """Where a sample has a layer's measure, or one of the whole model's."""
        if measure in OF_THE_MODEL:
            return len(MEASURES) * len(self.modules) + OF_THE_MODEL.index(measure)
        return len(MEASURES) * layer + MEASURES.index(measure)

    def after(self, earlier: "Trace") -> "Trace":
        """Put an earlier attempt in front, up to the step at which this one resumed."""
        start = self.steps[0]
        count = sum(step < start for step in earlier.steps)
        return replace(
            self,
            steps=earlier.steps[:count] + self.steps,
            samples=earlier.samples[:count] + self.samples,
            starts=[step for step in earlier.starts if step < start] + self.starts,
            norms=[point for point in earlier.norms if point.end <= start] + self.norms,
        )

    def moved(self, by: float) -> "Trace":
        return replace(
            self,
            steps=[step + by for step in self.steps],
            starts=[step + by for step in self.starts],
            norms=[point.moved(by) for point in self.norms],
            moved_by=self.moved_by + by,
        )


def read_traces(queries: Queries, run: Document) -> list[Trace]:
    """One for each model of the latest attempt that has layers, reaching back through resumes."""
    found: dict[str, Trace] = {}
    for number in range(run["attempts"], 0, -1)[:_MOST_ATTEMPTS]:
        histories = queries.history(run["id"], str(number))
        traces = {each["model"]: Trace.of(each) for each in histories if each["layers"]}
        if not found:
            found = traces
        else:
            for key in found.keys() & traces.keys():
                if found[key].modules == traces[key].modules:
                    found[key] = found[key].after(traces[key])
        if found and all(each.steps[0] == 0 for each in found.values()):
            break
    return list(found.values())


def shared_layers(one: Trace, other: Trace) -> dict[str, tuple[int, int]]:
    """By name, the number that each has for the layer."""
    theirs = {name: at for at, name in enumerate(other.modules)}
    return {name: (at, theirs[name]) for at, name in enumerate(one.modules) if name in theirs}
