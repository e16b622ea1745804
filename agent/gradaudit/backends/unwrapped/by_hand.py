"""Several ranks and no wrapper: the script, a hook or the optimizer reduces gradients, if any does.

Nothing says that the ranks are in step, so the agent makes no collective.
"""

import sys
from typing import Any

import torch.distributed as dist

from gradaudit.backends.unwrapped.single import SingleProcess
from gradaudit.measure.measurement import Scan
from gradaudit.model.network import Network
from gradaudit.notices import decline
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


def megatron_built(args: Any, kwargs: Any) -> None:
    state = sys.modules["megatron.core.parallel_state"]
    given = dict(zip(("self", "config", "ddp_config"), args, strict=False)) | kwargs
    whole = state.is_initialized() and state.get_data_parallel_world_size() == dist.get_world_size()
    if not whole or given["ddp_config"].use_distributed_optimizer:
        decline(
            "Megatron-Core's model parallelism and distributed optimizer are not supported,"
            " so only each rank's own main_grad is watched"
        )
