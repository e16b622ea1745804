"""Back ends under which a rank may not see its peers' NaN, so that all share one number a step.

Every rank makes the same collectives in the same order, whatever fails on one of them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradaudit.guard import guard
from gradaudit.measure.measurement import NotFinite, Scan, all_norms, joint_norm
from gradaudit.measure.transfer import gather
from gradaudit.model.backend import Backend
from gradaudit.torch_internals.tensors import local_part


class NormSharingBackend(Backend):
    holds_whole_model = False
    shares_norm = True
    may_be_judged_late = False
    # Summing over each in turn sums over all ranks that are in step. None is the whole world.
    groups: Sequence[Any] = (None,)
    _reduced_norm: Tensor

    def share_of_squares(self) -> Tensor:
        """What this rank adds to the square of the reduced gradient's norm."""
        return joint_norm(list(map(local_part, self.network.gradients())), self.device).square()

    def reduced_norms(self, scans: Sequence[Scan], weights_norms: Sequence[Tensor]) -> list[Tensor]:
        share = guard(self._share, [*all_norms(scans), *weights_norms])
        return self._norms_from(self.zero() if share is None else share)

    def _norms_from(self, share: Tensor) -> list[Tensor]:
        self._reduced_norm = self._sum(share).sqrt()
        return [self._reduced_norm]

    def _share(self, other_norms: Sequence[Tensor]) -> Tensor:
        # Times zero, these leave the norm alone unless one of them is not finite.
        return self.share_of_squares() + gather(other_norms, self.device).sum() * 0

    def agree(self, seen: NotFinite, reduced_norm: float | None) -> NotFinite:
        if math.isfinite(float(self._reduced_norm) if reduced_norm is None else reduced_norm):
            return NotFinite()
        return NotFinite(*self.any_rank(*seen))

    def any_rank(self, *flags: bool) -> list[bool]:
        counts = self._sum(torch.tensor(flags, dtype=torch.float32, device=self.device))
        return [count > 0 for count in counts.tolist()]

    def _sum(self, value: Tensor) -> Tensor:
        for group in self.groups:
            dist.all_reduce(value, group=group)
        return value

    def zero(self) -> Tensor:
        return torch.zeros((), dtype=torch.float64, device=self.device)
