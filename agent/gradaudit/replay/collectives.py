"""A replay must never enter a collective, so it answers as if every peer held this rank's data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradaudit import nested
from gradaudit.host.deadline import ReplayStopped
from gradaudit.torch_internals.distributed import finished_work


def answer_locally(
    name: str, args: Any, before_write: Callable[[Tensor], None]
) -> tuple[Any, list[Tensor]]:
    """Return what the op would, and the tensors whose values are therefore only a guess."""
    first = nested.find(args[0])
    if name in ("allreduce_", "broadcast_"):
        return (args[0], finished_work(first)), first
    if name in ("allgather_", "_allgather_base_"):
        own = nested.find(args[1])[0].reshape(-1)
        for output in first:
            before_write(output)
            output.copy_(own.repeat(output.numel() // max(1, own.numel())).view_as(output))
        return (args[0], finished_work(first)), first
    if name in ("barrier", "allreduce_coalesced_", "reduce_"):
        return finished_work(first), first
    if name in ("all_reduce", "broadcast"):
        return (result := args[0].clone()), [result]
    if name == "all_gather_into_tensor":
        return (result := torch.cat([args[0]] * args[1])), [result]
    if name in ("wait_tensor", "all_reduce_"):
        return args[0], first
    raise ReplayStopped(f"it met the collective {name.strip('_')}")
