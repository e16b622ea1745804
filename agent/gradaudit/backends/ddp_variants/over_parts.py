"""DDP over tensor parallelism. It reduces this rank's part of each weight among the replicas.

DDP makes plain parameters of the parts. From the first forward on, the modules hold DTensors that
are views of those, so a replay is given its weights as a sharded model's is.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradaudit.backends.base.mesh import SEVERAL_MESHES, Shares, share_one_1d_mesh
from gradaudit.backends.base.norm_sharing import NormSharingBackend
from gradaudit.backends.ddp import DDP
from gradaudit.model.backend import Backend, CopyOf
from gradaudit.model.shards import ShardedWeight
from gradaudit.ranks.topology import Topology
from gradaudit.torch_internals import ddp_variants as internals
from gradaudit.torch_internals.tensors import distributed_like, layout_of


class OverParts(NormSharingBackend, DDP):
    values_cross_ranks = replays_on_every_rank = True
    fits_in_a_capsule = False

    @staticmethod
    def fits(ddp: DistributedDataParallel) -> bool:
        return bool(_layouts(ddp))

    @classmethod
    def around(cls, wrapper: Any) -> Backend | str:
        return super().around(wrapper) if share_one_1d_mesh(_layouts(wrapper)) else SEVERAL_MESHES

    def __init__(self, ddp: DistributedDataParallel) -> None:
        super().__init__(ddp)
        mesh, rank, replicas = _layouts(ddp)[0].mesh, dist.get_rank(), list(self.ranks)
        self.replay_group = mesh.get_group()
        # DDP's reduction has brought a bad value to the replicas already.
        self.groups = [self.replay_group]
        parts = dist.get_process_group_ranks(self.replay_group)
        self.ranks = sorted({replica + part - rank for replica in replicas for part in parts})
        self.topology = Topology(
            replica=replicas.index(rank), part=parts.index(rank), equal_ranks=sorted(replicas)
        )
        self._shares = Shares(self.network.parameters.values(), len(parts))
        self._parts = [
            (module, name, each)
            for module in self.network.modules()
            for name, each in module.named_parameters(recurse=False)
            if layout_of(each) is not None
        ]

    def share_of_squares(self) -> Tensor:
        return self._shares.squares(self.device)

    def replays_alone(self, *, made_up_weights: bool = False) -> bool:
        """With made-up results of the collectives, where the values do not matter."""
        return made_up_weights

    def sharded_weights(self) -> Sequence[ShardedWeight]:
        return [
            ShardedWeight(
                each,
                vars(module).get(name),
                [(module, name)],
                each.shape,
                each.dtype,
                own=each.detach(),
                lengths={},
                distribute=distributed_like(layout_of(each)),
            )
            for module, name, each in self._parts
        ]

    def can_borrow(self) -> bool:
        return True

    def borrow(self, number: int) -> Tensor:
        return self._parts[number][2].data

    def prepare_replay(self, copy_of: CopyOf) -> None:
        super().prepare_replay(copy_of)
        internals.drop_data_parallel_hooks(copy_of(self.network.roots[0]))


def _layouts(ddp: DistributedDataParallel) -> list[Any]:
    return list(filter(None, map(layout_of, ddp.parameters())))
