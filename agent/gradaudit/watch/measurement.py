"""Statistics that stay on the device during a step, and reach the host in one read."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit.torch_internals.tensors import foreach_norm
from gradaudit.values import host_bytes, real_values


class Scan(NamedTuple):
    """One part of the local gradient, such as a bucket."""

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
    # The parameters of the buckets whose local gradient was not finite, or only seemed so.
    suspects: list[Tensor]
    certain: bool


def norm_of(values: Tensor) -> Tensor:
    if values.dtype == torch.float32 and values.is_contiguous() and values.numel() < 1 << 31:
        flat = values if values.ndim == 1 else values.view(-1)
        return torch.dot(flat, flat).sqrt_()  # The fastest of torch's reductions on a CPU.
    wide = torch.float32 if values.dtype == torch.half else None
    norm: Tensor = torch.linalg.vector_norm(values, dtype=wide)
    return norm


def joint_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    half = bool(tensors) and all(each.dtype == torch.half for each in tensors)
    each = foreach_norm(tensors, torch.float32 if half else None) if tensors else ()
    return norm_of(gather(each, device))


def scan(gradient: Tensor, parameters: Sequence[Tensor], *, exactly: bool = True) -> Scan:
    values = real_values(gradient)
    if not exactly or values.numel() == 0:
        return Scan(parameters, norm_of(values))
    low, high = torch.aminmax(values)
    return Scan(parameters, norm_of(values), torch.maximum(-low, high))


def gather(scalars: Sequence[Tensor], device: torch.device) -> Tensor:
    widest = torch.float32 if device.type == "mps" else torch.float64
    if not scalars:
        return torch.zeros(1, dtype=widest, device=device)
    try:
        return torch.stack(list(scalars)).to(device, widest)
    except RuntimeError:  # The model spans devices.
        return torch.stack([each.to(device, widest) for each in scalars])


def _joined(pieces: Sequence[Tensor], device: torch.device) -> Tensor:
    if len(pieces) == 1:
        return pieces[0]
    return torch.cat([piece.to(device).view(torch.uint8) for piece in pieces])


def read(
    scans: Sequence[Scan],
    reduced_norms: Sequence[Tensor],
    weights_norms: Sequence[Tensor],
    loss_scale: Tensor | None,
    samples: Sequence[Tensor],
    device: torch.device,
) -> Measurement:
    scalars = [each.norm for each in scans]
    scalars += [each.norm if each.largest is None else each.largest for each in scans]
    scalars += [*reduced_norms, *weights_norms]
    if loss_scale is not None:
        scalars.append(loss_scale.reshape(()))
    pieces = [gather(scalars, device), *samples]
    data = host_bytes(_joined(pieces, device))
    numbers = struct.unpack_from(f"{len(scalars)}{'d' if pieces[0].itemsize == 8 else 'f'}", data)
    count = len(scans)
    norms, magnitudes, rest = numbers[:count], numbers[count : 2 * count], numbers[2 * count :]
    exact = all(each.largest is not None for each in scans)
    return Measurement(
        local_norm=math.nan if any(map(math.isnan, norms)) else math.hypot(*norms),
        local_max=max(magnitudes, default=0.0),
        certain=exact or any(map(math.isnan, norms)),
        reduced_norm=math.hypot(*rest[: len(reduced_norms)]),
        weights_norm=math.hypot(*rest[len(reduced_norms) :][: len(weights_norms)]),
        loss_scale=None if loss_scale is None else rest[-1],
        weight_samples=data[pieces[0].nbytes :],
        suspects=[
            parameter
            for each, magnitude in zip(scans, magnitudes, strict=True)
            if not math.isfinite(magnitude)
            for parameter in each.parameters
        ],
    )
