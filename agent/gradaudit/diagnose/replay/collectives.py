"""A replay must never enter a collective, so it answers as if every peer held this rank's data."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradaudit.deadline import ReplayStopped
from gradaudit.tensors import nested
from gradaudit.torch_internals.distributed import finished_work, group_rank

_GATHERING = ("allgather_", "_allgather_base_", "gather_")
_EXCHANGING = (
    "scatter_",
    "alltoall_",
    "alltoall_base_",
    "reduce_scatter_",
    "_reduce_scatter_base_",
)


class Answer(NamedTuple):
    result: Any
    # The tensors whose values are only a guess, and those of this rank that they were made from.
    guessed: list[Tensor]
    sent: Sequence[Tensor] = ()


def answer_locally(
    name: str, args: Any, before_write: Callable[[Tensor], None], peers_differ: bool
) -> Answer:
    first = nested.in_operation(args[0])
    if name in ("allreduce_", "broadcast_"):
        return Answer((args[0], finished_work(first)), first)
    if name in _GATHERING or name in _EXCHANGING:
        sent = nested.in_operation(args[1])
        for output in first:
            before_write(output)
        _fill(first, sent, group_rank(args[2]) if peers_differ and name in _GATHERING else None)
        only_work = name in ("alltoall_base_", "gather_")
        work = finished_work(first)
        return Answer(work if only_work else (args[0], work), first, sent)
    if name in ("barrier", "allreduce_coalesced_", "reduce_", "recv_", "recv_any_source_"):
        return Answer(finished_work(first), first)
    if name in ("all_reduce", "broadcast", "all_to_all_single"):
        return Answer(result := args[0].clone(), [result], first)
    if name == "all_gather_into_tensor":
        return Answer(result := torch.cat([args[0]] * args[1]), [result], first)
    if name == "reduce_scatter_tensor":
        return Answer(result := torch.stack(args[0].chunk(args[2])).sum(0), [result], first)
    if name == "wait_tensor":
        return Answer(args[0], [])
    if name == "all_reduce_":
        return Answer(args[0], first)
    raise ReplayStopped(f"it met the collective {name.strip('_')}")


def _fill(outputs: list[Tensor], sent: list[Tensor], own_rank: int | None) -> None:
    """With `own_rank`, the other ranks' places get different values of the same kind."""
    if not sent or not (own := torch.cat([each.reshape(-1) for each in sent])).numel():
        for output in outputs:
            output.zero_()
        return
    sizes = [output.numel() for output in outputs]
    copies = own.repeat(sum(sizes) // own.numel() + 1, 1)
    if own_rank is not None and own.is_floating_point():
        for rank in set(range(len(copies))) - {own_rank}:
            copies[rank] = own.roll(rank + 1) * (1 - 1 / (rank + 8))
    for output, values in zip(outputs, copies.reshape(-1)[: sum(sizes)].split(sizes), strict=True):
        output.copy_(values.view_as(output))
