"""Watching a model's weights: that they stay finite, and a fingerprint to compare with peers."""

import itertools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradaudit.measure import measurement
from gradaudit.measure.flat_copies import FlatCopies
from gradaudit.measure.harmless_updates import is_harmless
from gradaudit.measure.measurement import gather, joint_norm, norm_of
from gradaudit.tensors.values import extremes, has_nan
from gradaudit.torch_internals.tensors import has_plain_values, is_dtensor, is_freed, local_part

_SAMPLED_VALUES = 1 << 13
_SHORTEST_SAMPLE = 8
# Larger tensors are scanned where they lie. Smaller ones are first packed together, since
# the cost of a call would exceed that of its work.
_SMALL = 1 << 13
_PACK = 1 << 18
_CPU = torch.device("cpu")
_WIDE = (torch.float32, torch.bfloat16, torch.float64)
# An optimizer's first updates are all scanned. Of its harmless ones after that, one in so many is.
SCANNED_EVERY = 16


@dataclass(slots=True)
class _Plan:
    """How one optimizer's parameters are scanned."""

    parameters: Sequence[Tensor]
    packs: list[list[Tensor]]
    wide: bool
    # The id of the optimizer's state, which `load_state_dict` replaces.
    state: int
    updates: int = 0


class Finiteness:
    """Scans weights after any update that could spoil them, so that a NaN is tied to its update."""

    def __init__(self, parameters: Mapping[str, Tensor], part: Callable[[Tensor], Tensor]) -> None:
        """`part` gives the values that this rank has of a parameter."""
        self._part = part
        # The latest update could not have spoilt the weights unless its optimizer's state was bad.
        self.update_was_harmless = False
        self._parameters = parameters
        # Parameters that began with -inf, as the forbidden transitions of a CRF do.
        self._masks: set[int] = set()
        self._scans: dict[int, list[Tensor]] = {}
        self._plans: dict[int, _Plan] = {}
        self._sharded = any(part(each) is not each for each in parameters.values())
        self._started = False
        self._bad: list[str] = []

    def after_update(
        self, parameters: Sequence[Tensor], optimizer: Optimizer, *, modest_gradient: bool
    ) -> None:
        """A scan's result stays on the device, until the optimizer's next one replaces it."""
        key, state = id(optimizer), id(getattr(optimizer, "state", None))
        plan = self._plans.get(key)
        if plan is None or plan.parameters is not parameters or plan.state != state:
            wanted = list(filter(self._is_scanned, parameters))
            wide = all(each.dtype in _WIDE for each in wanted)
            plan = self._plans[key] = _Plan(parameters, _packs(wanted, self._part), wide, state)
        plan.updates += 1
        settled = modest_gradient and plan.wide and plan.updates > SCANNED_EVERY
        harmless = settled and is_harmless(optimizer)
        self.update_was_harmless = harmless and (self.update_was_harmless or not self._scans)
        if not harmless or plan.updates % SCANNED_EVERY == 0:
            self._scans[key] = self._scan(plan.packs)

    def _scan(self, packs: list[list[Tensor]]) -> list[Tensor]:
        packs = [[*map(self._part, pack)] for pack in packs] if self._sharded else packs
        with torch.no_grad():
            if packs and not measurement.is_host(device := packs[0][0].device):
                # A few fused kernels, for any number of tensors.
                return [joint_norm([each for pack in packs for each in pack], device)]
            totals = [_total(pack[0] if len(pack) == 1 else torch.cat(pack)) for pack in packs]
            return totals if len(totals) < 4 else [gather(totals, _CPU).sum()]

    def _is_scanned(self, parameter: Tensor) -> bool:
        """A table with sparse gradients is far larger than the work that a step does on it."""
        if is_lazy(parameter):
            return False
        sparse = parameter.grad is not None and parameter.grad.is_sparse
        return id(parameter) not in self._masks and not (
            self._started and sparse and parameter.numel() > _PACK
        )

    def pending_scans(self) -> list[Tensor]:
        return [each for scan in self._scans.values() for each in scan]

    def take_scans(self) -> list[Tensor]:
        if not self._started and not self._scans:
            wanted = list(filter(self._is_scanned, self._parameters.values()))
            return self._scan(_packs(wanted, self._part))
        scans, self._scans = self.pending_scans() if self._scans else [], {}
        return scans

    def nan_went_unscanned(self) -> bool:
        """For when the audit ends. An Inf would prove nothing: evaluation may mask with it."""
        weights = map(self._part, filter(self._is_scanned, self._parameters.values()))
        readable = (each for each in weights if has_plain_values(each) and not is_freed(each))
        return self.update_was_harmless and any(map(has_nan, readable))

    def note_finite(self) -> None:
        self._started = True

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
            if only_negative and not self._started:
                self._masks.add(id(parameter))
                self._plans.clear()
            mask = only_negative and id(parameter) in self._masks
            if not (math.isfinite(low) and math.isfinite(high)) and not mask:
                names.append(name)
        self._started = True
        return names


def _total(values: Tensor) -> Tensor:
    """A number that is finite if they all are, or else calls for an exact look."""
    return values.sum() if values.dtype in (torch.float32, torch.bfloat16) else norm_of(values)


def _packs(parameters: Sequence[Tensor], part: Callable[[Tensor], Tensor]) -> list[list[Tensor]]:
    """Group the small tensors that `torch.cat` can join as they are."""
    packs: list[list[Tensor]] = []
    filling: dict[object, tuple[list[Tensor], int]] = {}
    for parameter in parameters:
        local = part(parameter)
        kind = (local.shape[1:], local.dtype, local.device)
        pack, size = filling.get(kind, ([], _PACK))
        if not local.ndim or local.numel() > _SMALL:
            packs.append([parameter])
            continue
        if size >= _PACK:
            packs.append(pack := [])
            size = 0
        pack.append(parameter)
        filling[kind] = (pack, size + local.numel())
    return packs


class Fingerprint:
    """A few exact values from each parameter. Sums would differ with hardware and threads."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        dense = {
            name: each
            for name, each in parameters.items()
            if type(each) is torch.nn.Parameter or is_dtensor(each)
            if each.layout == torch.strided and local_part(each).numel()
        }
        self.names = sorted(dense, key=lambda name: str(dense[name].dtype))
        self._parameters = [dense[name] for name in self.names]
        self._sharded = any(map(is_dtensor, self._parameters))
        self._addresses: list[int] = []
        self._copies = FlatCopies([])

    def sample(self) -> list[Tensor]:
        parameters = [*map(local_part, self._parameters)] if self._sharded else self._parameters
        addresses = list(map(Tensor.data_ptr, parameters))
        if addresses != self._addresses:  # The script may have rebound `.data`.
            self._addresses = addresses
            length = max(_SHORTEST_SAMPLE, _SAMPLED_VALUES // max(1, len(self._parameters)))
            self._copies = FlatCopies([_middle_of(each, length) for each in parameters])
        return self._copies.copy()

    def digest(self, samples: bytes) -> int:
        return (zlib.crc32(samples) or 1) if samples else 0

    def parameter_digests(self, samples: bytes) -> bytes:
        sizes = (view.nbytes for views in self._copies.runs for view in views)
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return b"".join(zlib.crc32(samples[a:b]).to_bytes(4, "big")[:2] for a, b in bounds)


def _middle_of(parameter: Tensor, length: int) -> Tensor:
    """A run of values in memory order, on which DDP requires its ranks to agree."""
    values = parameter.data
    values = values.permute(sorted(range(values.ndim), key=lambda d: -values.stride()[d]))
    while not values.is_contiguous():
        values = values[len(values) // 2]
    start = max(0, (values.numel() - length) // 2)
    return values.view(-1)[start : start + length]
