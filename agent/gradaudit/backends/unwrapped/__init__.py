"""Models that no wrapper announces. They are found by their optimizers and their backwards."""

from gradaudit.backends.unwrapped.by_hand import ReducedByHand
from gradaudit.backends.unwrapped.single import SingleProcess
from gradaudit.backends.unwrapped.tensor_parallel import TensorParallel, lie_on_one_line
from gradaudit.torch_internals.distributed import rank_and_world_size
from gradaudit.torch_internals.tensors import is_dtensor
from gradaudit.watch.backend import Backend
from gradaudit.watch.network import Network


def backend_for(network: Network) -> Backend | str:
    """Or the reason why there is none."""
    if spread := [each for each in network.parameters.values() if is_dtensor(each)]:
        if not lie_on_one_line(spread):
            return "tensor parallelism over several meshes or dimensions is not supported"
        return TensorParallel(network)
    return SingleProcess(network) if rank_and_world_size()[1] == 1 else ReducedByHand(network)
