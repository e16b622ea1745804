"""Statistics that stay on the device during a step, and reach the host in one read."""

import math
import operator
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit.tensors.values import host_bytes, real_values
from gradaudit.torch_internals.tensors import foreach_norm

_DTYPE = operator.attrgetter("dtype")
_GRADIENT = operator.attrgetter("grad")
_KIND = operator.attrgetter("__class__", "layout", "dtype.is_complex", "requires_grad")
_ORDINARY = frozenset({(Tensor, torch.strided, False, False)})


class Scan(NamedTuple):
    """One part of the local gradient: that of a parameter, or of a few neighbours."""

    parameters: Sequence[Tensor]
    norm: Tensor
    # The largest magnitude, which is exact where a norm can overflow. It costs another pass.
    largest: Tensor | None = None


class NotFinite(NamedTuple):
    """What an exact look has found not to be finite. All ranks of a group agree on `gradient`."""

    gradient: bool = False
    weights: bool = False


@dataclass(slots=True)
class Measurement:
    """What one synced backward showed on this rank."""

    local_norm: float
    # The largest magnitude, or a bound on it.
    local_max: float
    # Overflow makes these two infinite on finite values: they only call for an exact check.
    reduced_norm: float
    weights_norm: float
    loss_scale: float | None
    weight_samples: bytes
    # The parameters of the parts whose local gradient was not finite, or only seemed so.
    suspects: list[Tensor]
    certain: bool
    # The parameters of each part that has a gradient, and that gradient's norm before reduction.
    # A part is known by its first parameter, since DDP reorders them in its first steps.
    parts: Sequence[Sequence[Tensor]] = ()
    part_norms: Sequence[float] = ()
    # The root of the backward, if that is one number. Like the norms, it holds the loss scale.
    loss: float | None = None
    # What `reduced_norm` is made of, as the back end gave it.
    reduced_parts: Sequence[float] = ()


def norm_of(values: Tensor) -> Tensor:
    wide = torch.float32 if values.dtype == torch.half else None
    norm: Tensor = torch.linalg.vector_norm(values, dtype=wide)
    return norm


def norms_of(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """One call, which an accelerator runs as a few fused kernels."""
    if not tensors:
        return ()
    half = tensors[0].dtype == torch.half and len(set(map(_DTYPE, tensors))) == 1
    return foreach_norm(tensors, torch.float32 if half else None)


def joint_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    return norm_of(gather(norms_of(tensors), device))


def largest_of(values: Tensor) -> Tensor:
    low, high = torch.aminmax(values)
    return torch.maximum(-low, high)


def scan(gradient: Tensor, parameters: Sequence[Tensor], *, exactly: bool = True) -> Scan:
    values = real_values(gradient)
    largest = largest_of(values) if exactly and values.numel() else None
    return Scan(parameters, norm_of(values), largest)


def scan_parts(
    gradients: Sequence[Tensor], parts: Iterable[Sequence[Tensor]], largest: Tensor | None = None
) -> list[Scan]:
    """The gradients are dense and real. No Python code runs for each of them."""
    fields = zip(parts, norms_of(gradients), repeat(largest), strict=False)
    return list(map(tuple.__new__, repeat(Scan), fields))


def scan_each(parameters: Sequence[Tensor]) -> list[Scan]:
    gradients = list(map(_GRADIENT, parameters))
    present = list(map(operator.is_not, gradients, repeat(None)))
    gradients = list(compress(gradients, present))
    if not _ORDINARY.issuperset(map(_KIND, gradients)):
        gradients = list(map(real_values, gradients))
    return scan_parts(gradients, zip(compress(parameters, present)))


def gather(scalars: Sequence[Tensor], device: torch.device) -> Tensor:
    widest = torch.float32 if device.type == "mps" else torch.float64
    if not scalars:
        return torch.zeros(1, dtype=widest, device=device)
    try:
        return torch.stack(list(scalars)).to(device, widest)
    except RuntimeError:  # The model spans devices.
        return torch.stack([each.to(device, widest) for each in scalars])


def is_host(device: torch.device) -> bool:
    return device.type == "cpu"


def _to_host(
    scalars: Sequence[Tensor], samples: Sequence[Tensor], device: torch.device
) -> tuple[Sequence[float], bytes]:
    """Each copy from an accelerator waits for its queue, so they are packed into one."""
    if is_host(device):
        return list(map(Tensor.item, scalars)), b"".join(map(host_bytes, samples))
    numbers = gather(scalars, device)
    pieces = [piece.to(device).view(torch.uint8) for piece in (numbers, *samples)]
    data = host_bytes(torch.cat(pieces) if samples else numbers)
    layout = f"{len(scalars)}{'d' if numbers.itemsize == 8 else 'f'}"
    return struct.unpack_from(layout, data), data[numbers.nbytes :]


def read(
    scans: Sequence[Scan],
    reduced_norms: Sequence[Tensor],
    weights_norms: Sequence[Tensor],
    loss_scale: Tensor | None,
    samples: Sequence[Tensor],
    device: torch.device,
    loss: Tensor | None = None,
) -> Measurement:
    """With no `reduced_norms`, nothing is reduced and the gradient stays as it was scanned."""
    parts, norms, largest = zip(*scans, strict=True) if scans else ((), (), ())
    exact = all(map(operator.is_not, largest, repeat(None)))
    scalars = [*norms, *reduced_norms, *weights_norms, *(largest if exact else ())]
    if loss is not None:
        scalars.append(loss)
    if loss_scale is not None:
        scalars.append(loss_scale.reshape(()))
    numbers, data = _to_host(scalars, samples, device)
    reduced_at = len(norms)
    weights_at = reduced_at + len(reduced_norms)
    largest_at = weights_at + len(weights_norms)
    part_norms, reduced_parts = numbers[:reduced_at], numbers[reduced_at:weights_at]
    magnitudes = numbers[largest_at : largest_at + reduced_at] if exact else part_norms
    local_norm, has_nan = math.hypot(*part_norms), False
    suspects: list[Tensor] = []
    if not math.isfinite(local_norm):
        has_nan = any(map(math.isnan, part_norms))
        local_norm = math.nan if has_nan else local_norm
        for part, magnitude in zip(parts, magnitudes, strict=True):
            suspects += () if math.isfinite(magnitude) else part
    return Measurement(
        local_norm,
        max(magnitudes, default=0.0),
        math.hypot(*reduced_parts) if reduced_norms else local_norm,
        math.hypot(*numbers[weights_at:largest_at]),
        None if loss_scale is None else numbers[-1],
        data,
        suspects,
        exact or has_nan,
        parts,
        part_norms,
        None if loss is None else numbers[-1 if loss_scale is None else -2],
        reduced_parts,
    )
