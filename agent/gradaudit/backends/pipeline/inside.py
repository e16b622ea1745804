"""How each stage's module is spread in its turn, by DDP, FSDP2 or tensor parallelism."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import fx, nn
from torch.nn.parallel import DistributedDataParallel

from gradaudit.backends.base.norm_sharing import NormSharingBackend
from gradaudit.backends.ddp_variants import DDPVariants
from gradaudit.backends.fsdp2 import FSDP2
from gradaudit.backends.unwrapped import backend_for
from gradaudit.model.backend import Backend
from gradaudit.model.network import Network
from gradaudit.torch_internals import fsdp, fsdp1
from gradaudit.torch_internals.ddp_variants import replicate_state
from gradaudit.torch_internals.tensors import has_plain_values, is_dtensor


class Inside(NamedTuple):
    """The back end that a stage's module would have by itself. It is not audited as a model."""

    backend: Backend
    # Summing over each in turn sums over the ranks that share the stage.
    groups: Sequence[Any]


def look_inside(root: nn.Module) -> Inside | str:
    """Or the reason why the stage cannot be audited."""
    modules, parameters = list(root.modules()), list(root.parameters())
    if any(map(fsdp1.is_unit, modules)) or any(map(replicate_state, modules)):
        return "a pipeline with FSDP1 or `replicate` inside is not supported"
    if any(isinstance(each, DistributedDataParallel) for each in modules[1:]):
        return "a pipeline with DDP around a part of a stage is not supported"
    replicas = []
    if isinstance(root, DistributedDataParallel):
        backend, replicas = DDPVariants.around(root), [root.process_group]
    elif any(map(fsdp.is_sharded, modules)):
        backend = FSDP2.around(root)
    elif any(map(is_dtensor, parameters)):
        backend = backend_for(Network([root], parameters))
    elif all(map(has_plain_values, parameters)):
        backend = Backend(Network([root], parameters))
    else:
        return "a pipeline whose parameters are of a tensor subclass is not supported"
    if isinstance(backend, str):
        return backend
    if any(isinstance(getattr(each, "graph", None), fx.Graph) for each in modules):
        backend.fits_in_a_capsule = False  # The nodes of a traced stage cannot be rebuilt.
    own = backend.groups if isinstance(backend, NormSharingBackend) else ()
    return Inside(backend, [*own, *replicas])
