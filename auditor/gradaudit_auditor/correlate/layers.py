"""A model's history by layer, as it is stored and as `gradaudit layers` gives it."""

import base64
import math
import statistics
import struct
from dataclasses import dataclass
from typing import Any

from gradaudit_protos.v1.ingest_pb2 import LayerHistory

MEASURES = ("gradient_norm", "weight_norm", "update_ratio")
OF_THE_MODEL = ("loss", "learning_rate", "loss_scale")
MAX_BYTES = 2 << 20


@dataclass(frozen=True, kw_only=True, slots=True)
class Layers:
    modules: list[str]
    steps: list[int]
    # `LayerHistory.numbers` in base 64.
    numbers: str

    @classmethod
    def of(cls, history: LayerHistory) -> "Layers | None":
        """None for one that is malformed or too large."""
        width = len(MEASURES) * len(history.modules) + len(OF_THE_MODEL)
        whole = len(history.numbers) == 4 * width * len(history.steps) > 0
        if not whole or history.ByteSize() > MAX_BYTES:
            return None
        numbers = base64.b64encode(history.numbers).decode()
        return cls(modules=list(history.modules), steps=list(history.steps), numbers=numbers)

    def merged(self, other: "Layers") -> "Layers":
        return max(other, self, key=lambda each: each.steps[-1])

    def documents(self) -> list[dict[str, Any]]:
        data = base64.b64decode(self.numbers)
        numbers = [_rounded(each) for (each,) in struct.iter_unpack("<f", data)]
        width, last = len(numbers) // len(self.steps), len(MEASURES) * len(self.modules)
        shared = {name: numbers[last + at :: width] for at, name in enumerate(OF_THE_MODEL)}
        return [
            {
                "module": module,
                "steps": self.steps,
                **{
                    name: numbers[len(MEASURES) * layer + at :: width]
                    for at, name in enumerate(MEASURES)
                },
                **shared,
            }
            for layer, module in enumerate(self.modules)
        ]


def most_unusual_first(documents: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """By how far a layer's norms have moved otherwise than most layers' have."""
    scores = [0.0] * len(documents)
    # A gradient's norm is noisy, and a weight's is not.
    for name, weight in (("weight_norm", 1.0), ("gradient_norm", 0.2)):
        moves = [_move(each[name]) for each in documents]
        common = statistics.median_low(moves or [0.0])
        scores = [a + weight * abs(move - common) for a, move in zip(scores, moves, strict=True)]
    return [documents[at] for at in sorted(range(len(documents)), key=lambda at: -scores[at])]


def _move(values: list[float | None]) -> float:
    logs = [math.log(each) for each in values if each and each > 0]
    return logs[-1] - statistics.median(logs[: len(logs) // 2 + 1]) if logs else 0.0


def _rounded(number: float) -> float | None:
    return float(f"{number:.6g}") if math.isfinite(number) else None
