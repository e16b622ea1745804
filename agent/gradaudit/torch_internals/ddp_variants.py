"""`replicate`, DDP's Python reducer, and what DDP does to tensor parallelism."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

REPLICATE = "torch.distributed._composable.replicate"

_LOCALIZING = "torch.distributed.tensor.parallel.ddp"


def replicate_state(module: nn.Module) -> Any:
    """What `replicate` keeps of a module, or None."""
    owners = (getattr(each, "__self__", None) for each in module._forward_pre_hooks.values())
    return next((each for each in owners if type(each).__module__ == REPLICATE), None)


def wrapper_of(state: Any) -> Any:
    """It is built in the first forward, around a list of the module's parameters."""
    return getattr(state, "_ddp", None)


def owns(state: Any, ddp: Any) -> bool:
    return ddp.module is state._param_list


def syncs(state: Any) -> bool:
    return not state._no_sync


def moved_to_device(ddp: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    if ddp.device_ids:
        (args,), (kwargs,) = ddp.to_kwargs(args, kwargs, ddp.device_ids[0])
    return args, kwargs


def drop_data_parallel_hooks(root: nn.Module) -> None:
    """Give each module new tables, without the hooks that reduce or that swap parameters."""
    for module in root.modules():
        for table in ("_forward_pre_hooks", "_forward_hooks"):
            hooks = vars(module)[table]
            kept = [
                (key, hook)
                for key, hook in hooks.items()
                if getattr(hook, "__module__", "") not in (REPLICATE, _LOCALIZING)
            ]
            vars(module)[table] = type(hooks)(kept)


def hook_before_the_others(parameter: Tensor, hook: Callable[[Tensor], None]) -> Any:
    """The engine runs them in the order of insertion, which `move_to_end` does not change."""
    earlier = list(parameter._post_accumulate_grad_hooks or ())
    handle = parameter.register_post_accumulate_grad_hook(hook)
    table: Any = parameter._post_accumulate_grad_hooks
    for key in earlier:
        table[key] = table.pop(key)
    return handle


def run_module_unintercepted(ddp: Any, args: Any, kwargs: Any) -> Any:
    """As `_run_ddp_forward` does, but past the patch of `Module.__call__`."""
    with ddp._inside_ddp_forward():
        return ddp.module._wrapped_call_impl(*args, **kwargs)
