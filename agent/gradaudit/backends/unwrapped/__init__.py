"""Models that no wrapper announces. They are found by their optimizers and their backwards."""

from gradaudit.backends.base.mesh import SEVERAL_MESHES, share_one_1d_mesh
from gradaudit.backends.unwrapped.by_hand import ReducedByHand
from gradaudit.backends.unwrapped.single import SingleProcess
from gradaudit.backends.unwrapped.tensor_parallel import TensorParallel
from gradaudit.model.backend import Backend
from gradaudit.model.network import Network
from gradaudit.torch_internals.distributed import rank_and_world_size
from gradaudit.torch_internals.tensors import is_dtensor, layout_of


def backend_for(network: Network) -> Backend | str:
    """Or the reason why there is none."""
    if spread := [each for each in network.parameters.values() if is_dtensor(each)]:
        on_one_line = share_one_1d_mesh(map(layout_of, spread))
        return TensorParallel(network) if on_one_line else SEVERAL_MESHES
    return SingleProcess(network) if rank_and_world_size()[1] == 1 else ReducedByHand(network)
