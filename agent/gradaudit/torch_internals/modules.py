"""The insides of modules."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn


def plain_name(name: str) -> str:
    wrappers = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
    return ".".join(part for part in name.split(".") if part not in wrappers)


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """Empty for a module whose constructor has failed. TorchScript's table is no dict."""
    return dict(vars(module).get("_modules", {}).items())


def parameter_table(module: nn.Module) -> dict[str, Tensor | None]:
    return dict(vars(module).get("_parameters", {}).items())


def replace_parameter_table(
    module: nn.Module, make: Callable[[dict[str, Any]], Any], changes: Mapping[str, Any]
) -> None:
    vars(module)["_parameters"] = make({**parameter_table(module), **changes})


def buffer_table(module: nn.Module) -> Any:
    """The module's own table, which is no dict under TorchScript."""
    return vars(module).get("_buffers", {})


def local_batch_norm(module: nn.SyncBatchNorm) -> Callable[[Tensor], Tensor]:
    return functools.partial(nn.modules.batchnorm._BatchNorm.forward, module)


def is_torchs_own_call(function: Callable[..., Any]) -> bool:
    """Whether this `Module.__call__` only chooses between the compiled call and `_call_impl`."""
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    return set(names) == {"_compiled_call_impl", "_call_impl"}
