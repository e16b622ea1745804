"""Parameters that are DTensors on one mesh of one dimension, as `parallelize_module` leaves them.

The mesh's ranks meet in each forward or backward, so they are in step, and replay together.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from gradaudit.backends.unwrapped.single import SingleProcess
from gradaudit.torch_internals.tensors import is_dtensor, local_part
from gradaudit.values import real_values
from gradaudit.watch.agreeing import Agreeing
from gradaudit.watch.measurement import joint_norm
from gradaudit.watch.network import Network


class TensorParallel(Agreeing, SingleProcess):
    values_cross_ranks = replays_on_every_rank = True
    fits_in_a_capsule = False

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        spread: list[Any] = [each for each in network.parameters.values() if is_dtensor(each)]
        self.replay_group = spread[0].device_mesh.get_group()
        self.groups = [self.replay_group]
        self.ranks = range(dist.get_world_size())
        self._mesh_size: int = spread[0].device_mesh.size()
        # Other meshes hold replicas, and the script reduces among them.
        self.reduces_later = self._mesh_size < len(self.ranks)
        # A backward that reaches only the others may be one rank's alone.
        self._telling = spread if any(each.requires_grad for each in spread) else self._telling
        self._split = {id(p) for p in spread if not all(at.is_replicate() for at in p.placements)}

    def share_of_squares(self) -> Tensor:
        split: list[Tensor] = []
        copied: list[Tensor] = []
        for each in self.network.parameters.values():
            if each.grad is not None:
                values = real_values(local_part(each.grad))
                (split if id(each) in self._split else copied).append(values)
        own = joint_norm(split, self.device).square()
        return own + joint_norm(copied, self.device).square() / self._mesh_size


def lie_on_one_line(parameters: Sequence[Any]) -> bool:
    meshes = {each.device_mesh for each in parameters}
    return len(meshes) == 1 and meshes.pop().ndim == 1
