"""Watching that a model's weights stay finite."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradaudit.measure import transfer
from gradaudit.measure.harmless_updates import is_harmless
from gradaudit.measure.measurement import joint_norm
from gradaudit.measure.transfer import Transfer
from gradaudit.tensors.values import extremes, has_nan
from gradaudit.torch_internals.tensors import has_plain_values, is_freed

_LARGE_TABLE = 1 << 18
_WIDE = (torch.float32, torch.bfloat16, torch.float64)
# An optimizer's first updates are all scanned. Of its harmless ones after that, one in so many is.
SCANNED_EVERY = 16


@dataclass(slots=True)
class _Plan:
    """How one optimizer's parameters are scanned."""

    parameters: Sequence[Tensor]
    scanned: list[Tensor]
    wide: bool
    # The id of the optimizer's state, which `load_state_dict` replaces.
    state: int
    updates: int = 0


class Finiteness:
    """Scans weights after any update that could poison them, to tie a NaN to its update."""

    def __init__(self, parameters: Mapping[str, Tensor], part: Callable[[Tensor], Tensor]) -> None:
        """`part` gives the values that this rank has of a parameter."""
        self._part = part
        # The latest update cannot have poisoned the weights unless the optimizer's state was bad.
        self.update_was_harmless = False
        self._parameters = parameters
        # Parameters that began with -inf, as the forbidden transitions of a CRF do.
        self._masks: set[int] = set()
        # By optimizer: the norm of its weights after an update, on the device.
        self.scans: dict[int, Tensor] = {}
        # The same on their way to the host, where that does not wait.
        self._transfer: Transfer | None = None
        self._plans: dict[int, _Plan] = {}
        self._sharded = any(part(each) is not each for each in parameters.values())
        # The weights have been looked at since the audit began.
        self.started = False
        self._bad: list[str] = []

    def after_update(
        self, parameters: Sequence[Tensor], optimizer: Optimizer, modest_gradient: bool
    ) -> None:
        key, state = id(optimizer), id(getattr(optimizer, "state", None))
        plan = self._plans.get(key)
        if plan is None or plan.parameters is not parameters or plan.state != state:
            wanted = list(filter(self._is_scanned, parameters))
            wide = all(each.dtype in _WIDE for each in wanted)
            plan = self._plans[key] = _Plan(parameters, wanted, wide, state)
        plan.updates += 1
        settled = modest_gradient and plan.wide and plan.updates > SCANNED_EVERY
        harmless = settled and is_harmless(optimizer)
        self.update_was_harmless = harmless and (self.update_was_harmless or not self.scans)
        if plan.scanned and (not harmless or plan.updates % SCANNED_EVERY == 0):
            norm = self.scans[key] = self._scan(plan.scanned)
            if norm.device.type in transfer.ASYNCHRONOUS:
                self._transfer = Transfer(list(self.scans.values()), (), norm.device)

    def _scan(self, parameters: list[Tensor]) -> Tensor:
        weights = list(map(self._part, parameters)) if self._sharded else parameters
        with torch.no_grad():
            return joint_norm(weights, weights[0].device)

    def _is_scanned(self, parameter: Tensor) -> bool:
        """A table with sparse gradients is far larger than the work that a step does on it."""
        if is_lazy(parameter):
            return False
        sparse = parameter.grad is not None and parameter.grad.is_sparse
        return id(parameter) not in self._masks and not (
            self.started and sparse and parameter.numel() > _LARGE_TABLE
        )

    def are_finite(self) -> bool:
        """Whether the scans since the last backward say so. A whole step is queued behind them."""
        if self._transfer is not None and math.isfinite(sum(self._transfer.read()[0])):
            self.scans, self._transfer = {}, None
        return self.started and not self.scans

    def take_scans(self) -> list[Tensor]:
        if not self.started and not self.scans:
            wanted = list(filter(self._is_scanned, self._parameters.values()))
            return [self._scan(wanted)] if wanted else []
        scans, self.scans, self._transfer = list(self.scans.values()), {}, None
        return scans

    def has_nan(self) -> bool:
        """For when no backward follows. An Inf would prove nothing: evaluation may mask with it."""
        weights = map(self._part, filter(self._is_scanned, self._parameters.values()))
        readable = (each for each in weights if has_plain_values(each) and not is_freed(each))
        return any(map(has_nan, readable))

    def bad_names(self) -> list[str]:
        """A run that goes on with poisoned weights pays for one tensor in each step."""
        if self._bad and has_nan(self._part(self._parameters[self._bad[0]])):
            return self._bad
        names = self._bad = []
        for name, parameter in self._parameters.items():
            if is_lazy(parameter):
                continue
            low, high = extremes(self._part(parameter))
            only_negative = low == -math.inf and high < math.inf
            if only_negative and not self.started:
                self._masks.add(id(parameter))
                self._plans.clear()
            mask = only_negative and id(parameter) in self._masks
            if not (math.isfinite(low) and math.isfinite(high)) and not mask:
                names.append(name)
        self.started = True
        return names
