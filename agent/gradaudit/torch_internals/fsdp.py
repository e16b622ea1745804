"""FSDP2's records of sharded modules and parameters."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def sharded_parameter(fsdp_param: Any) -> Tensor:
    parameter: Tensor = fsdp_param.sharded_param
    return parameter


def precision_of(module: Any) -> Any:
    return module._get_fsdp_state()._mp_policy


def _fsdp_states(root: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    for module in root.modules():
        if get_state := getattr(type(module), "_get_fsdp_state", None):
            yield module, get_state(module)


def unfinished_reductions(root: Any) -> Iterator[Any]:
    """After `set_is_last_backward(False)`, backward ends without waiting for these events."""
    if not (context := root._get_fsdp_state()._state_ctx).is_last_backward:
        for state in context.all_states:
            events = (group._post_reduce_event for group in _groups_of(state))
            yield from (each for each in events if each is not None)


def _groups_of(state: Any) -> Iterator[Any]:
    groups = getattr(state, "_fsdp_param_groups", None)
    return filter(None, [state._fsdp_param_group] if groups is None else groups)


def fsdp_params(root: nn.Module) -> Iterator[tuple[Any, torch.dtype | None]]:
    """FSDP's record of each parameter, with the dtype that forward uses."""
    # Modules that were sharded as one list share a state.
    for state in dict.fromkeys(state for _, state in _fsdp_states(root)):
        for group in _groups_of(state):
            for fsdp_param in group.fsdp_params:
                yield fsdp_param, state._mp_policy.param_dtype


def unsharded_parameter(fsdp_param: Any) -> Tensor | None:
    """What forward finds in the module. Outside forward and backward its memory is freed."""
    return getattr(fsdp_param, "_unsharded_param", None)


def holders_of(fsdp_param: Any) -> list[tuple[nn.Module, str]]:
    info = fsdp_param._module_info
    tied = zip(info.shared_modules, info.shared_param_names, strict=True)
    return [(info.module, info.param_name), *tied]


def whole_shape(fsdp_param: Any) -> torch.Size:
    """Under tensor parallelism, that of this rank's part."""
    shape: torch.Size = fsdp_param._orig_size
    return shape


def shard_dimension(fsdp_param: Any) -> int:
    return int(fsdp_param.fsdp_placement.dim)


def shard_ranks(fsdp_param: Any) -> list[int]:
    """The global ranks that have its shards, in their order."""
    return _ranks_of(getattr(fsdp_param.mesh_info, "shard_process_group", None))


def replica_ranks(fsdp_param: Any) -> list[int]:
    """The global ranks that have this rank's shard of it."""
    return _ranks_of(getattr(fsdp_param.mesh_info, "replicate_process_group", None))


def _ranks_of(group: Any) -> list[int]:
    return [dist.get_rank()] if group is None else dist.get_process_group_ranks(group)


def tensor_parallel_layout(fsdp_param: Any) -> Any:
    """The `mesh` and `placements` that it has in forward, or None if it is whole there."""
    if not fsdp_param.is_dtensor:
        return None
    return getattr(fsdp_param, "_unsharded_dtensor_spec", None) or fsdp_param._tp_spec


def replace_fsdp_hooks(
    root: nn.Module,
    copy_of: Callable[[Any], Any],
    before: Callable[[Any], Any],
    after: Callable[[Any], Any],
) -> None:
    """In each module's copy, put `before(policy)` and `after(policy)` for FSDP's own hooks."""
    for module, state in _fsdp_states(root):
        for table, handle, make in (
            ("_forward_pre_hooks", state._pre_forward_hook_handle, before),
            ("_forward_hooks", state._post_forward_hook_handle, after),
        ):
            ids = {each.id for each in getattr(handle, "handles", (handle,))}
            hooks = vars(copy_of(module))[table]
            vars(copy_of(module))[table] = type(hooks)(
                (key, make(state._mp_policy) if key in ids else hook) for key, hook in hooks.items()
            )


def is_sharded(module: object) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def class_before_sharding(value: object) -> type:
    """`fully_shard` gives a module a new class, derived from its own."""
    return type(value).__bases__[-1] if is_sharded(value) else type(value)
