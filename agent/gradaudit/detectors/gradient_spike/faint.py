"""Spikes that the whole model's norm hides: in one layer's gradient, or in the loss.

A model has many layers, and a healthy step runs no Python code for any of them.
"""

import math
import operator
import statistics
from array import array
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import compress, repeat
from typing import NamedTuple

from torch import Tensor

from gradaudit.detectors.gradient_spike.spread import (
    ABOVE_RECENT,
    CONVERGED,
    SETTLED,
    WINDOW,
    Spread,
)
from gradaudit.diagnose.origins.step import Spiked
from gradaudit.measure.measurement import Measurement
from gradaudit.model.network import Network

# A bias before a normalisation has a gradient of rounding errors, far below this share.
_LEAST_SHARE = 1e-5
# The layers that are judged closely in one step.
_JUDGED = 8
_FIRST = operator.itemgetter(0)


class Faint(NamedTuple):
    spiked: Spiked
    # It is so far beyond the whole run that it needs no replay to count.
    beyond_doubt: bool


class FaintSpikes:
    def __init__(self, network: Network) -> None:
        self._network = network
        # Each part's first parameter, by id, and all of its parameters.
        self._keys: list[int] = []
        self._parts: list[Sequence[Tensor]] = []
        self._latest_parts: object = None
        # A row for each step, of each part's norm and then the loss.
        self._rows: deque[array[float]] = deque(maxlen=WINDOW)
        self._count = 0
        # The largest of each column in the whole run, and what it must exceed to be looked at.
        self._largest: list[float] = []
        self._ceilings: list[float] = []
        # The largest values of the step under way.
        self._peaks: list[float] = []
        # By what spiked: the scale of a task that has been seen to recur.
        self._recurring: dict[str, float] = defaultdict(float)

    def end_step(self, *, ordinary: bool) -> None:
        peaks, self._peaks = self._peaks, []
        if not (ordinary and peaks):
            return
        self._rows.append(array("f", peaks))
        self._count += 1
        if self._count % SETTLED == 0:
            recent = list(map(max, *list(self._rows)[-SETTLED:]))
            self._largest = list(map(max, self._largest or recent, recent))
            self._ceilings = [ABOVE_RECENT * each if each > 0 else math.inf for each in recent]

    def note(self, measured: Measurement, loss: float) -> bool:
        """Return whether anything is above its ceiling."""
        if measured.parts is self._latest_parts:
            row = list(measured.part_norms)
        elif not all(measured.parts):  # A sharded group may be frozen whole.
            return False
        else:
            keys = list(map(id, map(_FIRST, measured.parts)))
            same = keys == self._keys
            row = list(measured.part_norms) if same else self._in_order(keys, measured)
            self._latest_parts = measured.parts if same else None
        row.append(loss)
        if measured.loss_scale:
            row = list(map(operator.truediv, row, repeat(measured.loss_scale)))
        self._peaks = list(map(max, self._peaks, row)) if self._peaks else row
        return any(map(operator.gt, row, self._ceilings))

    def _in_order(self, keys: list[int], measured: Measurement) -> list[float]:
        """Some parts have no gradient in this step, or one has its first."""
        norms = dict(zip(keys, measured.part_norms, strict=True))
        if norms.keys() - self._keys:
            covered = {id(each) for part in measured.parts for each in part}
            absent = [part for part in self._parts if id(part[0]) not in covered]
            self._parts = [*measured.parts, *absent]
            self._keys = [id(part[0]) for part in self._parts]
            self._rows.clear()
            self._count, self._largest, self._ceilings, self._peaks = 0, [], [], []
        return list(map(norms.get, self._keys, repeat(0.0)))

    def loss_has_converged(self) -> bool:
        """It has fallen to near 0, and this step's is not far beyond what it has been."""
        if not (self._largest and self._peaks):
            return False
        level = statistics.median(row[-1] for row in list(self._rows)[-SETTLED:])
        largest = self._largest[-1]
        return 0 <= CONVERGED * level < largest and self._peaks[-1] < CONVERGED * largest

    def allow(self, spiked: Spiked) -> None:
        self._recurring[spiked.what] = max(self._recurring[spiked.what], spiked.value)

    def furthest(self, size_factor: float) -> Faint | None:
        """The layer that has left its own spread furthest in this step, or else the loss."""
        peaks, loss = self._peaks, len(self._keys)
        above = list(compress(range(loss + 1), map(operator.gt, peaks, self._ceilings)))
        least = _LEAST_SHARE * math.hypot(*peaks[:loss])
        parts = [at for at in above if at < loss and peaks[at] > least]
        parts.sort(key=lambda at: self._ceilings[at] / peaks[at])
        for columns in self._layers(parts[:_JUDGED]):
            names = [self._name(each) for at in columns for each in self._parts[at]]
            what = f"the gradient norm of {_describe(names)}"
            if found := self._judge(columns, what, tuple(names), size_factor):
                return found
        if loss in above and min(row[loss] for row in self._rows) > 0:
            return self._judge([loss], "the loss", (), size_factor)
        return None

    def _layers(self, parts: list[int]) -> Iterator[list[int]]:
        """A bias is judged with its weight, since few values make a noisy norm."""
        if parts:
            layers = [self._name(part[0]).rpartition(".")[0] for part in self._parts]
            for at in parts:
                alike = map(operator.eq, layers, repeat(layers[at]))
                yield list(compress(range(len(layers)), alike)) if layers[at] else [at]

    def _name(self, parameter: Tensor) -> str:
        return self._network.names.get(id(parameter), "")

    def _judge(
        self, columns: list[int], what: str, parameters: tuple[str, ...], size_factor: float
    ) -> Faint | None:
        def value_in(row: Sequence[float]) -> float:
            return math.hypot(*(row[at] for at in columns))

        earlier, value = list(map(value_in, self._rows)), value_in(self._peaks)
        if not all(earlier):  # It trains on some steps only, as an expert does.
            return None
        spread = Spread()
        for each in earlier:
            spread.add(each)
        spread.allow(self._recurring.get(what, 0.0))
        times = value / size_factor / max(value_in(self._largest), *earlier)
        if not spread.is_clear_spike(value / size_factor, times):
            return None
        spiked = Spiked(value, spread.level(), what, parameters, not parameters)
        return Faint(spiked, spread.is_beyond_doubt(times))


def _describe(parameters: Sequence[str]) -> str:
    # FSDP1's flat parameter is named after its parts: `a.weight+b.weight+2 more`.
    names = (name for each in parameters for name in each.split("+") if not name.endswith(" more"))
    layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))
    return f"`{layers[0]}`" if len(layers) == 1 else f"`{layers[-1]}` to `{layers[0]}`"
