"""DDP where it does not simply call a module and reduce its buckets. The variants combine."""

import functools
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradaudit.backends.ddp import DDP
from gradaudit.backends.ddp_variants.manual_optimization import ManualOptimization
from gradaudit.backends.ddp_variants.over_parts import OverParts
from gradaudit.backends.ddp_variants.python_reducer import PythonReducer
from gradaudit.backends.ddp_variants.replicated import Replicated
from gradaudit.model.backend import Backend
from gradaudit.torch_internals.ddp_variants import replicate_state

_VARIANTS = (OverParts, Replicated, PythonReducer, ManualOptimization)


class DDPVariants(DDP):
    @classmethod
    def claims(cls, module: nn.Module) -> bool:
        if isinstance(module, DistributedDataParallel):
            return any(each.fits(module) for each in _VARIANTS)
        return replicate_state(module) is not None

    @classmethod
    def around(cls, wrapper: Any) -> Backend | str:
        if not isinstance(wrapper, DistributedDataParallel):
            return "`replicate` is audited under `gradaudit run` or `exec`, and not by `attach`"
        variants = [each for each in _VARIANTS if each.fits(wrapper)]
        return (_combined(*variants) if variants else DDP).around(wrapper)


@functools.cache
def _combined(*variants: type[DDP]) -> type[DDP]:
    return type("+".join(each.__name__ for each in variants), variants, {})
