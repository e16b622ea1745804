"""Samples of a whole run in bounded memory: recent ones are all kept, and older ones thin out."""

import sys
from array import array
from collections.abc import Sequence

from gradaudit_protos.v1.ingest_pb2 import LayerHistory

# A sample has these for each layer, and then the loss, the learning rate and the loss scale.
MEASURES = ("gradient_norm", "weight_norm", "update_ratio")
_NUMBERS = 300_000
_MOST_SAMPLES = 256


class Series:
    def __init__(self, layers: Sequence[str]) -> None:
        self.layers = layers
        self.steps: list[int] = []
        self._samples: list[array[float]] = []
        self._room = min(_MOST_SAMPLES, _NUMBERS // (len(MEASURES) * max(1, len(layers))))

    def add(self, step: int, numbers: Sequence[float]) -> None:
        self.steps.append(step)
        self._samples.append(array("f", numbers))
        if len(self.steps) > self._room:
            steps, half = self.steps, self._room // 2
            # Of the older half, the one whose neighbours lie closest together.
            gone = min(range(1, half + 1), key=lambda at: steps[at + 1] - steps[at - 1])
            del steps[gone], self._samples[gone]

    def of(self, layer: int, measure: str) -> list[float]:
        at = layer * len(MEASURES) + MEASURES.index(measure)
        return [sample[at] for sample in self._samples]

    def latest(self, measure: str, back: int = 0) -> Sequence[float]:
        """By layer."""
        sample = self._samples[-1 - back :][0]
        return sample[MEASURES.index(measure) : len(MEASURES) * len(self.layers) : len(MEASURES)]

    def message(self) -> LayerHistory:
        numbers = array("f", b"".join(each.tobytes() for each in self._samples))
        if sys.byteorder == "big":
            numbers.byteswap()
        return LayerHistory(modules=self.layers, steps=self.steps, numbers=numbers.tobytes())
