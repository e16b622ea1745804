"""Parameters in 16 bits, whose every update is smaller than the gap to the next number."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradaudit.detectors.stuck_parameter.suspects import Reason, Suspects, largest
from gradaudit.model.audited import AuditedModel
from gradaudit.model.updates import rate_as_number
from gradaudit.torch_internals.tensors import has_plain_values, local_part

# A suspect must stand still for so many updates, or for all of a run that ends sooner.
UPDATES = 127
UPDATES_OF_A_SHORT_RUN = 32
# An update this small beside the weight is all but lost in float32 too: its gradient is noise.
_NEGLIGIBLE = 1e-6
# A few values of a shard may stand still while the parameter moves on other ranks.
_SMALLEST_SHARD = 8
_NOISE_IN_GAPS = 4

Group = dict[str, Any]


class Rates:
    """Nothing needs to move at a rate of 0, or while the rate is still warming up."""

    def __init__(self) -> None:
        self._highest: dict[int, float] = {}

    def settled_groups(self, optimizer: Optimizer) -> list[Group]:
        settled = []
        for index, group in enumerate(optimizer.param_groups):
            rate, planned = _number(group.get("lr")), _number(group.get("initial_lr"))
            highest = self._highest.get(index, 0.0)
            self._highest[index] = max(highest, rate)
            # A warm-up may have reached its peak between two looks.
            if 0 < rate < highest or (0 < rate == highest and highest >= 0.9 * planned):
                settled.append(group)
        return settled


def candidates(
    optimizer: Optimizer, model: AuditedModel, parameters: Sequence[Tensor]
) -> dict[str, Tensor]:
    """Other optimizers than torch's may keep what is rounded off, and apply it later."""
    if not type(optimizer).step.__module__.startswith("torch.optim."):
        return {}
    narrow = {id(each) for each in parameters if each.dtype in (torch.bfloat16, torch.half)}
    return {
        name: each
        for name, each in (model.network.parameters.items() if narrow else ())
        if id(each) in narrow
        and has_plain_values(local_part(each))
        and local_part(each).numel() >= min(each.numel(), _SMALLEST_SHARD)
    }


def lost_updates(suspects: Suspects, groups: Sequence[Group]) -> dict[str, Tensor]:
    """For each suspect, a number that is positive if only its dtype loses the coming update."""
    group_of = {id(each): group for group in groups for each in group["params"]}
    lost = {}
    for name, parameter in suspects.parameters.items():
        if (group := group_of.get(id(parameter))) and parameter.grad is not None:
            size = suspects.gradient_size(name)
            size = size * (size > _noise(name, suspects.model))
            if eps := _number(group.get("eps")):  # Adam and its kin divide the gradient's size out.
                size = size / (size + eps)
            move, weight = _number(group["lr"]) * size, largest(parameter)
            # One that a larger update leaves in place is held there, as by a clamp.
            limits = torch.finfo(parameter.dtype)
            gap = limits.eps * weight.clamp(min=limits.tiny)
            lost[name] = torch.minimum(move - _NEGLIGIBLE * weight, gap - move)
    return lost


def _noise(name: str, model: AuditedModel) -> Tensor | float:
    """A normalisation cancels the bias before it, whose gradient is then only rounding errors."""
    weight = model.network.parameters.get(f"{name.removesuffix('bias')}weight")
    if weight is None or weight.grad is None:
        return 0.0
    return _NOISE_IN_GAPS * torch.finfo(weight.dtype).eps * largest(weight.grad)


def reason(parameter: Tensor) -> Reason:
    dtype = str(parameter.dtype).removeprefix("torch.")
    return Reason(
        f"each update rounds to nothing in {dtype}",
        f"Near 1, neighbouring {dtype} numbers are {torch.finfo(parameter.dtype).eps:.2g} apart. An"
        " update of less than half the gap leaves a weight as it was, however often it is made.",
        "Keep the weights in float32 and compute under `torch.autocast`, or use an optimizer with"
        " master weights, Kahan summation or stochastic rounding.",
    )


def _number(value: object) -> float:
    return rate_as_number(value) or 0.0
