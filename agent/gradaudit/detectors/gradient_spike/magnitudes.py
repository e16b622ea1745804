"""A tracer that notes the range of what each operation reads and makes."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from gradaudit.deadline import Deadline
from gradaudit.diagnose.replay.tracer import Operation, Tracer
from gradaudit.sites import Place
from gradaudit.tensors import nested
from gradaudit.tensors.values import extremes, real_values

# Masks are filled with such numbers, and nothing comes of them.
_MASK = -1e30


class Range(NamedTuple):
    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def times(self, usual: "Range") -> float:
        """1 where the two cannot be compared."""
        known = 0 < usual.magnitude < math.inf and self.low > _MASK
        return self.magnitude / usual.magnitude if known and self.magnitude < math.inf else 1.0

    def __str__(self) -> str:
        return f"{self.low:.3g} to {self.high:.3g}"


def range_of(tensor: Tensor) -> Range:
    return Range(*extremes(tensor))


class Traced(NamedTuple):
    kernel: str
    # The autograd node that ran it, in backward.
    node: str
    place: Place
    operands: list[tuple[str, Range]]
    outputs: list[Range]


class Magnitudes(Tracer):
    def __init__(self, deadline: Deadline, limits: Mapping[Hashable, Traced] | None = None) -> None:
        """The operations in `limits` have their results cut down to the size that they had."""
        super().__init__(deadline)
        # In order of execution, under keys that another batch on the same lines gives too.
        self.traced: dict[Hashable, Traced] = {}
        self._limits = limits or {}
        self._counts: Counter[Hashable] = Counter()

    def run(self, operation: Operation) -> Any:
        kernel = operation.facts.name
        if "empty" in kernel:  # Its memory holds anything.
            return super().run(operation)
        operands = [(name, range_of(each)) for name, each in operation.inputs]
        result = super().run(operation)
        position = self.position()
        node = self.name_of(position.node) if position.node else ""
        where = (kernel, node, position.place.stack[:1], position.place.module)
        self._counts[where] += 1
        key, outputs = (where, self._counts[where]), nested.in_operation(result)
        # In forward, further results are what a kernel saves for its derivative.
        outputs = outputs if node else outputs[:1]
        if (limit := self._limits.get(key)) is not None:
            for output, usual in zip(outputs, limit.outputs, strict=False):
                if range_of(output).times(usual) > 1:
                    real_values(output).clamp_(-usual.magnitude, usual.magnitude)
        self.traced[key] = Traced(kernel, node, position.place, operands, [*map(range_of, outputs)])
        return result
