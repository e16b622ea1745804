"""Holding a function's backward to the slopes of its own forward, by central differences."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit.detectors.wrong_gradient.calls import copy_of

# Given the differentiable inputs, which it may overwrite, it returns the outputs.
Forward = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_DIRECTIONS = 8
# Each value is moved by this share of itself. The first that rounding does not drown is used.
_STEPS = {torch.float64: (1e-6, 2e-3, 5e-2), torch.float32: (2e-3, 5e-2)}
_LAST_STEP = (5e-2,)
_QUIET = 0.01
# A function that bends this much within a small move, relative to its slope, has jumps.
_JUMPS = 0.35
# An accelerator is waited for after each piece of a tensor, so its pieces are larger.
_VALUES_AT_ONCE, _ON_AN_ACCELERATOR = 1 << 18, 1 << 22


class Slopes(NamedTuple):
    """For one input, each relative to the size of its gradient."""

    error: float
    noise: float
    # The claimed slopes over the measured ones, and the error that is left after that factor.
    factor: float
    residual: float


class Probe:
    """It copies the inputs once at a time, since logits may fill much of a device."""

    def __init__(
        self,
        forward: Forward,
        inputs: Sequence[Tensor],
        dtype: torch.dtype | None,
        upstream: Sequence[Tensor | None],
    ) -> None:
        self._forward, self.inputs, self._dtype, self._upstream = forward, inputs, dtype, upstream
        self._directions = 0
        self.outputs = forward(self._copies())

    def slopes(self, at: int, claimed: Tensor) -> Slopes | None:
        """None if the outputs do not move with this input, which has a gradient all the same."""
        best, x = None, self.inputs[at]
        by_claim = math.hypot(*(_norm(c.double() * _finite(v)) for c, v in _pieces(claimed, x)))
        for step in _STEPS.get(self._dtype or x.dtype, _LAST_STEP):
            first = self._along(at, claimed, step)
            if first[1] == 0 and first[0] != 0:
                continue
            quiet = first[2] < _QUIET * _size(by_claim, [first])
            if quiet or best is None or first[2] < best[1][2]:
                best = step, first
            if quiet:
                break
        if best is None:
            return None
        trials = [best[1], *(self._along(at, claimed, best[0]) for _ in range(_DIRECTIONS - 1))]
        size = _size(by_claim, trials) or 1.0
        claims, measured, noises = torch.tensor(trials, dtype=torch.float64, device="cpu").T
        factor = float(claims @ measured / (measured @ measured)) if measured.any() else 1.0
        error, residual = (_rms(claims - each * measured) / size for each in (1, factor))
        return Slopes(error, _rms(noises) / size, factor, residual)

    def _along(self, at: int, claimed: Tensor, step: float) -> tuple[float, float, float]:
        """The claimed slope along a random direction, the measured one, and that one's noise."""
        claim, slope, bend, _ = self._differences(at, step, 0.0, claimed)
        return claim / (2 * step), slope / (2 * step), bend / (2 * step)

    def has_jumps(self, at: int) -> bool:
        """As rounding has, and all else that an estimator of the gradient stands in for."""
        x = self.inputs[at]
        share = 0.02 if (self._dtype or x.dtype).itemsize > 2 else 0.06
        mean = sum(float(_finite(each).double().abs().sum()) for (each,) in _pieces(x)) / x.numel()
        *_, bend, change = self._differences(at, share, mean, x)
        return change == 0 or bend > _JUMPS * change

    def _differences(
        self, at: int, share: float, floor: float, claimed: Tensor
    ) -> tuple[float, float, float, float]:
        """Move each value both ways, by a share of its size plus `floor`.

        Return the change that the gradient claims and, weighted by the upstream gradient, the
        outputs' change, their bend, and the change's norm.
        """
        self._directions += 1
        ends, claim = [], 0.0
        for sign in (1, -1):
            inputs = self._copies()
            claim += sign * self._move(inputs[at], self.inputs[at], sign * share, floor, claimed)
            ends.append(self._forward(inputs))
            del inputs
        slope, bend, change = 0.0, 0.0, 0.0
        for upstream, *outputs in zip(self._upstream, *ends, self.outputs, strict=True):
            for pieces in _pieces(upstream, *outputs) if upstream is not None else ():
                weight, high, low, middle = (each.double() for each in pieces)
                rise = _finite((high - low) * weight)
                slope, change = slope + float(rise.sum()), math.hypot(change, _norm(rise))
                bend = math.hypot(bend, _norm(_finite((high + low - 2 * middle) * weight)))
        return claim, slope, bend, change

    def _move(self, copy: Tensor, x: Tensor, share: float, floor: float, claimed: Tensor) -> float:
        """Return the change that the gradient claims for the move, as it has been rounded."""
        generator, claim = torch.Generator(x.device).manual_seed(self._directions), 0.0
        for moved, piece, gradient in _pieces(copy, x, claimed):
            old = piece.to(moved.dtype)
            signs = torch.randint(2, old.shape, generator=generator, device=x.device) * 2 - 1
            moved.copy_(old + (_finite(old).abs() + floor) * signs * share)
            claim += float((_finite(moved.double() - old.double()) * gradient).sum())
        return claim

    def _copies(self) -> list[Tensor]:
        return [copy_of(x, self._dtype or x.dtype, overlapping=False) for x in self.inputs]


def _pieces(*alike: Tensor) -> Iterator[Sequence[Tensor]]:
    """Matching views of tensors of one shape, each small enough to compute with."""
    first = alike[0]
    if first.numel() <= (_VALUES_AT_ONCE if first.is_cpu else _ON_AN_ACCELERATOR):
        yield alike
    else:
        longest = max(range(first.ndim), key=first.size)
        for half in zip(*(each.chunk(2, longest) for each in alike), strict=True):
            yield from _pieces(*half)


def _size(by_claim: float, trials: Sequence[tuple[float, ...]]) -> float:
    """How large a slope along a random direction is. The claim gives it most exactly."""
    measured = math.sqrt(sum(each[1] ** 2 for each in trials) / len(trials))
    return by_claim if by_claim / 3 < measured < 3 * by_claim else measured or by_claim


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def _norm(tensor: Tensor) -> float:
    return float(tensor.norm())


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
