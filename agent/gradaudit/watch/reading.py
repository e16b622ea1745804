"""Statistics that stay on the device during a step, and reach the host in one read."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit import torch_internals
from gradaudit.values import host_bytes, real_values


class Part(NamedTuple):
    """One bucket of the local gradient. The extremes are exact, where a norm can overflow."""

    parameters: Sequence[Tensor]
    norm: Tensor
    low: Tensor
    high: Tensor


@dataclass(slots=True)
class Reading:
    """What one synced backward showed on this rank."""

    local_norm: float
    local_max: float
    # Overflow makes these two infinite on finite values: they only call for an exact check.
    reduced_norm: float
    weights_norm: float
    loss_scale: float | None
    weight_samples: bytes
    # The parameters of the buckets whose local gradient was not finite.
    suspects: list[Tensor] = field(default_factory=list)


def norm_of(flat: Tensor) -> Tensor:
    if flat.dtype == torch.float32 and flat.dim() == 1:
        return torch.dot(flat, flat).sqrt_()  # The fastest of torch's reductions on a CPU.
    wide = torch.float32 if flat.dtype == torch.half else None
    norm: Tensor = torch.linalg.vector_norm(flat, dtype=wide)
    return norm


def joint_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    half = bool(tensors) and all(each.dtype == torch.half for each in tensors)
    each = torch_internals.norms(tensors, torch.float32 if half else None) if tensors else ()
    return norm_of(gather(each, device))


def scan(gradient: Tensor, parameters: Sequence[Tensor]) -> Part:
    values = real_values(gradient)
    if values.numel() == 0:
        values = values.new_zeros(1)
    return Part(parameters, norm_of(values), *torch.aminmax(values))


def gather(scalars: Sequence[Tensor], device: torch.device) -> Tensor:
    if not scalars:
        return torch.zeros(1, dtype=torch.float64, device=device)
    try:
        return torch.stack(list(scalars)).to(device, torch.float64)
    except RuntimeError:  # The model spans devices.
        return torch.stack([each.to(device, torch.float64) for each in scalars])


def read(
    parts: Sequence[Part],
    reduced_norms: Sequence[Tensor],
    weights_norms: Sequence[Tensor],
    loss_scale: Tensor | None,
    samples: Sequence[Tensor],
    device: torch.device,
) -> Reading:
    scalars = [value for part in parts for value in part[1:]]
    scalars += [*reduced_norms, *weights_norms]
    if loss_scale is not None:
        scalars.append(loss_scale.reshape(()))
    pieces = [gather(scalars, device), *samples]
    data = host_bytes(torch.cat([piece.to(device).view(torch.uint8) for piece in pieces]))
    numbers = struct.unpack_from(f"{len(scalars)}d", data)
    local, rest = numbers[: 3 * len(parts)], numbers[3 * len(parts) :]
    magnitudes = [max(-low, high) for low, high in zip(local[1::3], local[2::3], strict=True)]
    return Reading(
        local_norm=math.hypot(*local[0::3]),
        local_max=max(magnitudes, default=0.0),
        reduced_norm=math.hypot(*rest[: len(reduced_norms)]),
        weights_norm=math.hypot(*rest[len(reduced_norms) :][: len(weights_norms)]),
        loss_scale=None if loss_scale is None else rest[-1],
        weight_samples=data[pieces[0].nbytes :],
        suspects=[
            parameter
            for part, magnitude in zip(parts, magnitudes, strict=True)
            if not math.isfinite(magnitude)
            for parameter in part.parameters
        ],
    )
