"""The norms that a backward leaves on the device, and what they say once they reach the host."""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import compress, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradaudit.measure.transfer import Transfer, gather
from gradaudit.tensors.values import real_values
from gradaudit.torch_internals.tensors import foreach_norm

# Where Megatron and its like add up a parameter's gradient, in the place of `.grad`.
MAIN_GRAD = "main_grad"

_DTYPE = operator.attrgetter("dtype")
_GRADIENT = operator.attrgetter("grad")
_KIND = operator.attrgetter("layout", "requires_grad")
_PLAIN_TYPE = frozenset({Tensor})
_ORDINARY = frozenset({(torch.strided, False)})

# A parameter, or a few neighbours that share one norm. It is known by its first parameter.
Part = Sequence[Tensor]


class Scan(NamedTuple):
    """The norms of some parts of the local gradient."""

    parts: Sequence[Part]
    norms: Sequence[Tensor]
    # The largest magnitude in all, which is exact where a norm can overflow. It costs a pass.
    largest: Tensor | None = None


class NotFinite(NamedTuple):
    """What an exact look has found not to be finite. All ranks of a group agree on `gradient`."""

    gradient: bool = False
    weights: bool = False


ALL_FINITE = NotFinite()


class Measurement:
    """What one synced backward showed on this rank. Building it starts the transfer."""

    # Once it has been `read`:
    local_norm = 0.0
    # Overflow makes these two infinite on finite values: they only call for an exact check.
    reduced_norm = weights_norm = 0.0
    # What `reduced_norm` is made of, as the back end gave it.
    reduced_parts: Sequence[float] = ()
    # For each of `parts`, its norm before reduction.
    part_norms: Sequence[float] = ()
    loss_scale: float | None = None
    # The root of each backward that is one number. Like the norms, they hold the loss scale.
    losses: Sequence[float] = ()
    # The parameters of the parts whose local gradient was not finite, or only seemed so.
    suspects: Sequence[Tensor] = ()
    certain = True

    def __init__(
        self,
        scans: Sequence[Scan],
        reduced_norms: Sequence[Tensor],
        weights_norms: Sequence[Tensor],
        losses: Sequence[Tensor],
        loss_scale: Tensor | None,
        pieces: Sequence[Tensor | bytes],
        device: torch.device,
    ) -> None:
        """With no `reduced_norms`, nothing is reduced and the gradient stays as it was scanned."""
        self.parts: Sequence[Part] = scans[0].parts if len(scans) == 1 else []
        scalars: list[Tensor] = []
        largest: list[Tensor] = []
        for parts, norms, bound in scans:
            scalars += norms
            if parts is not self.parts:
                self.parts += parts  # type: ignore[operator]
            if bound is not None:
                largest += repeat(bound, len(norms))
        self._exact = len(largest) == len(scalars)
        self._counts = len(reduced_norms), len(weights_norms), len(losses)
        scalars += (*reduced_norms, *weights_norms, *losses, *(largest if self._exact else ()))
        self._scaled = loss_scale is not None
        if loss_scale is not None:
            scalars.append(loss_scale.reshape(()))
        self.transfer = Transfer(scalars, pieces, device)

    def read(self) -> list[bytes]:
        """Wait for the numbers. Return the bytes of each of the `pieces`."""
        numbers, pieces = self.transfer.read()
        count, (reduced, weights, losses) = len(self.parts), self._counts
        weights_at = count + reduced
        end = (losses_at := weights_at + weights) + losses
        self.part_norms = norms = numbers[:count]
        self.reduced_parts, self.losses = numbers[count:weights_at], numbers[losses_at:end]
        self.magnitudes = numbers[end : end + count] if self._exact else norms
        self.local_norm = math.hypot(*norms)
        if not math.isfinite(self.local_norm):
            has_nan = any(map(math.isnan, norms))
            self.local_norm = math.nan if has_nan else self.local_norm
            pairs = zip(self.parts, self.magnitudes, strict=True)
            self.suspects = [p for part, size in pairs if not math.isfinite(size) for p in part]
            self.certain = self._exact or has_nan
        self.reduced_norm = math.hypot(*self.reduced_parts) if reduced else self.local_norm
        if weights:
            self.weights_norm = math.hypot(*numbers[weights_at:losses_at])
        if self._scaled:
            self.loss_scale = numbers[-1]
        return pieces

    @property
    def local_max(self) -> float:
        """The largest magnitude, or a bound on it."""
        return float(max(self.magnitudes, default=0.0))


def gradient_getter(parameters: Sequence[Tensor]) -> Callable[[Tensor], Any]:
    """What gives the gradient of each of these, or None."""
    if not any(map(hasattr, parameters, repeat(MAIN_GRAD))):
        return _GRADIENT
    return lambda each: getattr(each, MAIN_GRAD, each.grad)


def norm_of(values: Tensor) -> Tensor:
    wide = torch.float32 if values.dtype == torch.half else None
    norm: Tensor = torch.linalg.vector_norm(values, dtype=wide)
    return norm


def norms_of(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """One call, which an accelerator runs as a few fused kernels."""
    if not tensors:
        return ()
    if tensors[0].dtype == torch.half and len(set(map(_DTYPE, tensors))) == 1:
        return foreach_norm(tensors, 2, dtype=torch.float32)
    return foreach_norm(tensors, 2)


def all_norms(scans: Sequence[Scan]) -> list[Tensor]:
    return [norm for each in scans for norm in each.norms]


def joint_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    return norm_of(gather(norms_of(tensors), device))


def largest_of(values: Tensor) -> Tensor:
    low, high = torch.aminmax(values)
    return torch.maximum(-low, high)


def scan(gradient: Tensor, parameters: Sequence[Tensor], *, exactly: bool = True) -> Scan:
    values = real_values(gradient)
    largest = largest_of(values) if exactly and values.numel() else None
    return Scan([parameters], [norm_of(values)], largest)


class EachGradient:
    """Scans the gradients of the same parameters in each step, with no Python code for any one."""

    def __init__(
        self, parameters: Sequence[Tensor], gradient_of: Callable[[Tensor], Any] = _GRADIENT
    ) -> None:
        self._parameters = parameters
        self._parts = list(zip(parameters))
        self._gradient_of = gradient_of

    def scan(self, norms: Sequence[Tensor] | None = None) -> Scan:
        """`norms` are those of the gradients that exist, where the script has computed them."""
        parts, gradients = self._parts, list(map(self._gradient_of, self._parameters))
        if not (plain := _PLAIN_TYPE.issuperset(map(type, gradients))):
            present = list(map(operator.is_not, gradients, repeat(None)))
            parts, gradients = list(compress(parts, present)), list(compress(gradients, present))
            plain = _PLAIN_TYPE.issuperset(map(type, gradients))
        if norms is None:
            if not (plain and _ORDINARY.issuperset(map(_KIND, gradients))):
                gradients = list(map(real_values, gradients))
            norms = norms_of(gradients)
        return tuple.__new__(Scan, (parts, norms, None))
