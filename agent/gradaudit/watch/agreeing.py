"""Back ends under which a rank may not see its peers' NaN, so that all share one number a step.

Every rank makes the same collectives in the same order, whatever fails on one of them.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradaudit.guard import guard
from gradaudit.torch_internals.tensors import local_part
from gradaudit.watch.backend import Backend
from gradaudit.watch.measurement import NotFinite, Scan, gather, joint_norm

# A replay of gathered weights needs the whole model on the origin rank.
MAX_GATHERED_BYTES = 16 << 30


class Agreeing(Backend):
    holds_whole_model = False
    # Summing over each in turn sums over all ranks that are in step. None is the whole world.
    groups: Sequence[Any] = (None,)
    _reduced_norm: Tensor

    def share_of_squares(self) -> Tensor:
        """What this rank adds to the square of the reduced gradient's norm."""
        return joint_norm(list(map(local_part, self.network.gradients())), self.device).square()

    def reduced_norms(self, scans: Sequence[Scan], weights_norms: Sequence[Tensor]) -> list[Tensor]:
        share = guard(self._share, [*(each.norm for each in scans), *weights_norms])
        self._reduced_norm = self._sum(self.zero() if share is None else share).sqrt()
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


class Sharded(Agreeing):
    """All ranks gather the weights in a fixed order, and those that will replay keep them."""

    # The step is faulty, and this rank has yet to say whether it wants the whole weights.
    _owes_answer = False

    def whole_sizes(self) -> list[int]:
        """The bytes of each tensor that one collective of `gathered` makes."""
        raise NotImplementedError

    def gathered(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each sharded parameter, and the whole of it as forward uses it."""
        raise NotImplementedError

    def agree(self, seen: NotFinite, reduced_norm: float | None) -> NotFinite:
        agreed = super().agree(seen, reduced_norm)
        self._owes_answer = agreed.gradient and not agreed.weights
        return agreed

    def gather_weights(self, wanted: bool) -> dict[int, Tensor] | None:
        if not self._owes_answer:
            return None
        self._owes_answer = False
        if not (sizes := self.whole_sizes()):
            return {}
        wanted = wanted and _has_room(self.device, sum(sizes) + 4 * max(sizes))
        cramped = not _has_room(self.device, 4 * max(sizes))
        some_want, some_cannot = self.any_rank(wanted, cramped)
        if sum(sizes) > MAX_GATHERED_BYTES or some_cannot or not some_want:
            return None
        with torch.no_grad():
            whole = {id(shard): each for shard, each in self.gathered() if wanted}
        return whole if wanted else None

    def finish_round(self) -> None:
        super().finish_round()
        self.gather_weights(wanted=False)


def joined_shards(shard: Tensor, group: Any) -> Tensor:
    """Flat shards of one size, end to end."""
    whole = shard.new_empty(dist.get_world_size(group), shard.numel())
    dist.all_gather(list(whole), shard.reshape(-1), group=group)
    return whole.view(-1)


def _has_room(device: torch.device, size: int) -> bool:
    if device.type != "cuda":
        return True
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached > size
