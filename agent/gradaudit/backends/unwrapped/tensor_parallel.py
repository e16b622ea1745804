"""Parameters that are DTensors on one mesh of one dimension, as `parallelize_module` leaves them.

The mesh's ranks meet in each forward or backward, so they are in step, and replay together.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from gradaudit.backends.base.mesh import Shares, pieces_of
from gradaudit.backends.base.norm_sharing import NormSharingBackend
from gradaudit.backends.unwrapped.single import SingleProcess
from gradaudit.measure.measurement import Scan
from gradaudit.model.network import Network
from gradaudit.ranks.topology import Topology
from gradaudit.torch_internals.tensors import is_dtensor


class TensorParallel(NormSharingBackend, SingleProcess):
    values_cross_ranks = replays_on_every_rank = True
    fits_in_a_capsule = False
    judged_norm = 0

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        spread: list[Any] = [each for each in network.parameters.values() if is_dtensor(each)]
        mesh = spread[0].device_mesh
        self.replay_group = mesh.get_group()
        self.groups = [self.replay_group]
        self.ranks = range(dist.get_world_size())
        # Other meshes hold replicas, and the script reduces among them.
        self.reduces_later = mesh.size() < len(self.ranks)
        # A backward that reaches only the others may be one rank's alone.
        self._telling = spread if any(each.requires_grad for each in spread) else self._telling
        self._shares = Shares(network.parameters.values(), mesh.size())
        self.replicas_agree = True
        parts = sorted(dist.get_process_group_ranks(self.replay_group))
        self.topology = Topology(part=mesh.get_local_rank(), equal_ranks=parts, equal_if_shown=True)

    def compared_parameters(self) -> list[str]:
        """Those that are not split. A script may also keep a plain one for each rank."""
        return [name for name, each in self.network.parameters.items() if pieces_of(each) == 1]

    def take_scans(self) -> list[Scan]:
        return self._shares.reuse(super().take_scans())

    def share_of_squares(self) -> Tensor:
        return self._shares.squares(self.device)

    def replays_alone(self, *, made_up_weights: bool = False) -> bool:
        """With made-up results of the collectives, where the values do not matter."""
        return made_up_weights
