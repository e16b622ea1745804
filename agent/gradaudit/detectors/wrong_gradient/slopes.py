"""Holding a function's backward to the slopes of its own forward, by central differences."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Given the differentiable inputs, it returns the outputs.
Forward = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_DIRECTIONS = 8
# Each value is moved by this share of itself. The first that rounding does not drown is used.
_STEPS = {torch.float64: (1e-6, 2e-3, 5e-2), torch.float32: (2e-3, 5e-2)}
_LAST_STEP = (5e-2,)
_QUIET = 0.01
# A function that bends this much within a small move, relative to its slope, has jumps.
_JUMPS = 0.35


class Slopes(NamedTuple):
    """For one input, each relative to the size of its gradient."""

    error: float
    noise: float
    # The claimed slopes over the measured ones, and the error that is left after that factor.
    factor: float
    residual: float


class Probe:
    def __init__(
        self, forward: Forward, inputs: Sequence[Tensor], upstream: Sequence[Tensor | None]
    ) -> None:
        self._forward, self.inputs, self._upstream = forward, inputs, upstream
        self._generator = torch.Generator().manual_seed(0)
        self.outputs = forward(inputs)

    def slopes(self, at: int, claimed: Tensor) -> Slopes | None:
        """None if the outputs do not move with this input, which has a gradient all the same."""
        best, x = None, self.inputs[at]
        for step in _STEPS.get(x.dtype, _LAST_STEP):
            first = self._along(at, claimed, step)
            if first[1] == 0 and first[0] != 0:
                continue
            quiet = first[2] < _QUIET * self._size(at, claimed, [first])
            if quiet or best is None or first[2] < best[1][2]:
                best = step, first
            if quiet:
                break
        if best is None:
            return None
        trials = [best[1], *(self._along(at, claimed, best[0]) for _ in range(_DIRECTIONS - 1))]
        size = self._size(at, claimed, trials) or 1.0
        claims, measured, noises = torch.tensor(trials, dtype=torch.float64, device="cpu").T
        factor = float(claims @ measured / (measured @ measured)) if measured.any() else 1.0
        error, residual = (_rms(claims - each * measured) / size for each in (1, factor))
        return Slopes(error, _rms(noises) / size, factor, residual)

    def _size(self, at: int, claimed: Tensor, trials: Sequence[tuple[float, ...]]) -> float:
        """How large a slope along a random direction is. The claim gives it most exactly."""
        by_claim = float((claimed.double() * _finite(self.inputs[at]).double()).norm())
        measured = math.sqrt(sum(each[1] ** 2 for each in trials) / len(trials))
        return by_claim if by_claim / 3 < measured < 3 * by_claim else measured or by_claim

    def _along(self, at: int, claimed: Tensor, step: float) -> tuple[float, float, float]:
        """The claimed slope along a random direction, the measured one, and that one's noise."""
        x = self.inputs[at]
        move = _finite(x) * self._signs(x) * step
        above, below = x + move, x - move
        direction = _finite(above.double() - below.double()) / (2 * step)
        slope, bend, _ = self._differences(at, above, below)
        return float((claimed.double() * direction).sum()), slope / (2 * step), bend / (2 * step)

    def has_jumps(self, at: int) -> bool:
        """As rounding has, and all else that an estimator of the gradient stands in for."""
        x = self.inputs[at]
        share = 0.02 if x.itemsize > 2 else 0.06
        size = (_finite(x).abs() + _finite(x).abs().mean()) * share
        move = size * self._signs(x)
        _, bend, change = self._differences(at, x + move, x - move)
        return change == 0 or bend > _JUMPS * change

    def _differences(self, at: int, above: Tensor, below: Tensor) -> tuple[float, float, float]:
        """Weighted by the upstream gradient: the outputs' change, their bend, and its norm."""
        ends = [
            self._forward([*self.inputs[:at], x, *self.inputs[at + 1 :]]) for x in (above, below)
        ]
        slope, bend, change = 0.0, 0.0, 0.0
        for weight, high, low, middle in zip(self._upstream, *ends, self.outputs, strict=True):
            if weight is not None:
                high, low, weight = high.double(), low.double(), weight.double()
                rise = _finite((high - low) * weight)
                slope, change = slope + float(rise.sum()), math.hypot(change, float(rise.norm()))
                curve = _finite((high + low - 2 * middle.double()) * weight)
                bend = math.hypot(bend, float(curve.norm()))
        return slope, bend, change

    def _signs(self, like: Tensor) -> Tensor:
        signs = torch.randint(
            2, like.shape, generator=self._generator, dtype=torch.int8, device="cpu"
        )
        return signs.to(like.device).to(like.dtype) * 2 - 1


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
