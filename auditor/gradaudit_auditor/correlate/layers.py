"""A model's history by layer, as it is stored and as `gradaudit layers` gives it."""

import base64
import math
import statistics
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from gradaudit_protos.v1.ingest_pb2 import LayerHistory, NearLimit

MEASURES = ("gradient_norm", "weight_norm", "update_ratio")
OF_THE_MODEL = ("loss", "learning_rate", "loss_scale")
MAX_BYTES = 2 << 20
# These become labels of a metric.
MAX_NEAR_LIMIT, _MAX_LABEL = 4, 200


@dataclass(frozen=True, kw_only=True, slots=True)
class Layers:
    modules: list[str]
    steps: list[int]
    # `LayerHistory.numbers` in base 64.
    numbers: str
    # `NearLimit`s as documents.
    near_limit: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, history: LayerHistory) -> "Layers | None":
        """None for one that is malformed or too large."""
        width = len(MEASURES) * len(history.modules) + len(OF_THE_MODEL)
        whole = len(history.numbers) == 4 * width * len(history.steps) > 0
        if not whole or history.ByteSize() > MAX_BYTES:
            return None
        numbers = base64.b64encode(history.numbers).decode()
        near = [_near_limit(each) for each in history.near_limit[:MAX_NEAR_LIMIT]]
        steps = list(history.steps)
        return cls(modules=list(history.modules), steps=steps, numbers=numbers, near_limit=near)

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


def nearest_to_limits(histories: Iterable[Layers]) -> list[dict[str, Any]]:
    """Over all of an attempt's models, soonest first, and one for each name."""
    near = sorted((x for each in histories for x in each.near_limit), key=lambda x: x["steps_left"])
    soonest: dict[str, dict[str, Any]] = {}
    for each in near:
        soonest.setdefault(each["module"], each)
    return list(soonest.values())[:MAX_NEAR_LIMIT]


def _near_limit(near: NearLimit) -> dict[str, Any]:
    texts = {name: getattr(near, name)[:_MAX_LABEL] for name in ("module", "measure", "dtype")}
    numbers = {"value": _rounded(near.value), "limit": _rounded(near.limit)}
    return texts | numbers | {"step": near.step, "steps_left": near.steps_left}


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
