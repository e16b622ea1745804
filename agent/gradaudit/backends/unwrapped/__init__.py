"""Models that no wrapper announces. They are found by their optimizers and their backwards."""

from gradaudit.backends.unwrapped.by_hand import ReducedByHand
from gradaudit.backends.unwrapped.single import SingleProcess
from gradaudit.torch_internals.distributed import rank_and_world_size
from gradaudit.watch.backend import Backend
from gradaudit.watch.network import Network


def backend_for(network: Network) -> Backend:
    return SingleProcess(network) if rank_and_world_size()[1] == 1 else ReducedByHand(network)
