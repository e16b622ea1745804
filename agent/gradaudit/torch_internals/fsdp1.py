"""`FullyShardedDataParallel`: its units, and the handle of each unit's flat parameter."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn


class FlatPart(NamedTuple):
    """One of the user's parameters. A tied one is held by several modules."""

    holders: list[tuple[nn.Module, str]]
    # Where it begins in the whole flat parameter.
    start: int
    shape: torch.Size
    # None if it is contiguous.
    strides: tuple[int, ...] | None


def is_unit(module: object) -> bool:
    return any(kind.__name__ == "FullyShardedDataParallel" for kind in type(module).__mro__) and (
        hasattr(module, "_is_root")
    )


def units(root: nn.Module) -> list[Any]:
    return [each for each in root.modules() if is_unit(each)]


def handles(root: nn.Module) -> list[Any]:
    return [each._handle for each in units(root) if each._handle]


def handle_of(unit: Any) -> Any:
    return unit._handle


def has_extension(unit: Any) -> bool:
    """Its flat parameter is made of tensor-parallel ones."""
    return bool(unit._handle) and any(unit._handle.flat_param._param_extensions)


def groups_of(unit: Any) -> list[Any]:
    """The group that shards, and under hybrid sharding the one that replicates."""
    across = getattr(unit, "_inter_node_pg", None)
    return [unit.process_group] if across is None else [unit.process_group, across]


def shard_ranks(handle: Any) -> list[int]:
    """The global ranks that have its shards, in their order."""
    sharded = handle.uses_sharded_strategy
    return dist.get_process_group_ranks(handle.process_group) if sharded else [dist.get_rank()]


def replica_ranks(unit: Any) -> list[int]:
    """The global ranks that have this rank's shard of the unit's flat parameter."""
    groups = groups_of(unit)[1 if unit._handle.uses_sharded_strategy else 0 :]
    return dist.get_process_group_ranks(groups[0]) if groups else [dist.get_rank()]


def has_communication_hook(unit: Any) -> bool:
    return unit._comm_hook is not None


def original_parameters(handle: Any) -> list[Tensor] | None:
    """None without `use_orig_params`."""
    return list(handle.flat_param._params) if handle._use_orig_params else None


def holders_of(handle: Any) -> list[tuple[nn.Module, str]]:
    return [(each.module, each.param_name) for each in handle.flat_param._param_infos]


def local_shard(handle: Any) -> Tensor:
    shard: Tensor = handle.flat_param._local_shard
    return shard


def forward_dtype(handle: Any) -> torch.dtype:
    dtype: torch.dtype = handle._fwd_bwd_param_dtype
    return dtype


def parts_of(handle: Any) -> Iterator[FlatPart]:
    flat = handle.flat_param
    starts = itertools.accumulate(flat._numels_with_padding, initial=0)
    padding = zip(starts, flat._is_padding_mask, strict=False)
    unpadded = (start for start, is_padding in padding if not is_padding)
    for index, (holder, start) in enumerate(zip(holders_of(handle), unpadded, strict=True)):
        tied = flat._shared_param_infos
        others = [
            (t.module, t.param_name) for t in tied if (t.prim_module, t.prim_param_name) == holder
        ]
        strides = None if flat._contiguities[index] else flat._strides[index]
        yield FlatPart([holder, *others], start, flat._shapes[index], strides)


def call_wrapped(unit: Any, args: Any, kwargs: Any) -> Any:
    return unit._fsdp_wrapped_module(*args, **kwargs)


def updates_in_backward(handle: Any) -> bool:
    return bool(getattr(handle, "_has_optim_in_backward", False))
