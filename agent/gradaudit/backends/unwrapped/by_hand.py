"""Several ranks and no wrapper: the script, a hook or the optimizer reduces gradients, if any does.

Nothing says that the ranks are in step, so the agent makes no collective.
"""

import torch.distributed as dist

from gradaudit.backends.unwrapped.single import SingleProcess
from gradaudit.measure.measurement import Scan
from gradaudit.model.network import Network
from gradaudit.ranks.collectives import COLLECTIVES
from gradaudit.ranks.topology import Topology
from gradaudit.torch_internals.collectives import collectives_in_all_groups


class ReducedByHand(SingleProcess):
    values_cross_ranks = True
    may_be_judged_late = False

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.ranks = range(dist.get_world_size())
        self.reduces_later = self.custom_reduction = self.replicas_agree = True
        self.topology = Topology(equal_if_shown=True)

    def take_scans(self) -> list[Scan]:
        self.collectives_made = collectives_in_all_groups()
        self.receives_activations = bool(COLLECTIVES.received)  # The script may be a pipeline.
        return super().take_scans()
