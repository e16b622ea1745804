"""The insides of modules."""

import functools
from collections.abc import Callable

from torch import Tensor, nn


def plain_name(name: str) -> str:
    wrappers = ("_orig_mod", "_checkpoint_wrapped_module")
    return ".".join(part for part in name.split(".") if part not in wrappers)


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def local_batch_norm(module: nn.SyncBatchNorm) -> Callable[[Tensor], Tensor]:
    return functools.partial(nn.modules.batchnorm._BatchNorm.forward, module)
