"""The collectives of a replay that a mesh's ranks run together.

They go through a Gloo group of their own, on the host, which a rank leaves when its replay ends or
fails. Its peers then stop too, and training's own groups are never touched.
"""

import time
import zlib
from collections.abc import Callable
from datetime import timedelta
from math import inf
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradaudit.deadline import Deadline, ReplayStopped
from gradaudit.tensors.values import is_finite
from gradaudit.torch_internals import distributed as internals

_REDUCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.sum,
    "avg": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "product": torch.prod,
}
_JOINED = ("all_reduce", "all_reduce_", "all_gather_into_tensor", "reduce_scatter_tensor")


class Exchanged(NamedTuple):
    name: str
    result: Tensor
    # What some other rank sent was not finite.
    from_peers: bool


class Exchange:
    """The first replay talks to the peers. Later ones, which are one rank's, get its results."""

    def __init__(self, group: Any, key: str, deadline: Deadline, patience: float = inf) -> None:
        """It waits `patience` seconds at most for peers that may have no reason to come."""
        self._waiting = Deadline(min(patience, deadline.left))
        self._name = internals.name_of_group(group)
        self._rank, self._size = dist.get_rank(group), dist.get_world_size(group)
        self._key = f"gradaudit/{key}/replay-{dist.get_global_rank(group, 0)}"
        self._deadline = deadline
        self._gloo: Any = None
        self._began = False
        self._record: list[Exchanged] = []
        self._next = 0

    def begin_replay(self) -> None:
        self._next = 0
        if not self._began:
            self._began = True
            try:
                if self._all_have_come():
                    self._gloo = internals.gloo_group(self._key, self._rank, self._size, self._left)
            except RuntimeError:
                self._gloo = None

    def begin_trial(self) -> None:
        """A replay with other values, which the peers run too."""
        self._record.clear()
        self.begin_replay()

    def most(self, value: float) -> float:
        """The greatest of the ranks' values, between two trials."""
        self.begin_replay()
        return float(self._from_all("most", torch.tensor(value, dtype=torch.float64)).max())

    def leave(self) -> None:
        self._gloo = None
        if not self._began:
            self._began = True
            internals.default_store().compare_set(f"{self._key}/begins", "", "no")

    @property
    def _left(self) -> timedelta:
        return timedelta(seconds=min(max(self._deadline.left, 0.05), 86_400))

    def _all_have_come(self) -> bool:
        """The first rank to know decides for all, so none waits in a group that another shuns."""
        store, decision = internals.default_store(), f"{self._key}/begins"
        if store.add(f"{self._key}/arrived", 1) == self._size:
            return bool(store.compare_set(decision, "", "yes") == b"yes")
        while not store.check([decision]) and self._waiting.left > 0:
            time.sleep(0.005)
        return bool(store.compare_set(decision, "", "no") == b"yes")

    def answer(self, name: str, args: Any) -> Exchanged | None:
        """None for a collective of another kind or another group."""
        if name not in _JOINED or internals.name_of_group(args[-1]) != self._name:
            return None
        if self._next == len(self._record):
            self._record.append(self._exchange(name, args))
        known, self._next = self._record[self._next], self._next + 1
        if known.name != name:
            raise ReplayStopped("it made other collectives than the first replay")
        return known._replace(result=known.result.to(args[0].device, copy=True))

    def _exchange(self, name: str, args: Any) -> Exchanged:
        own = args[0].detach().cpu().contiguous()
        parts = self._from_all(name, own)
        if name == "reduce_scatter_tensor":
            parts = parts.chunk(self._size, dim=1)[self._rank]
        from_peers = not all(is_finite(p) for rank, p in enumerate(parts) if rank != self._rank)
        if name == "all_gather_into_tensor":
            return Exchanged(name, parts.flatten(0, min(1, own.ndim)), from_peers)
        if (reduce := _REDUCTIONS.get(args[1])) is None:
            raise ReplayStopped(f"it met the reduction {args[1]}")
        return Exchanged(name, reduce(parts, 0).to(own.dtype), from_peers)

    def _from_all(self, name: str, own: Tensor) -> Tensor:
        """Gloo ends the process when sizes differ, so they are compared first."""
        header = torch.tensor([zlib.crc32(f"{name} {own.dtype} {own.shape}".encode())])
        if (self._gathered(header) != header).any():
            self._gloo = None
            raise ReplayStopped("a peer's replay made another collective")
        return self._gathered(own)

    def _gathered(self, own: Tensor) -> Tensor:
        if self._gloo is None:
            raise ReplayStopped("a peer's replay has ended or never began")
        parts = own.new_empty(self._size, own.numel())
        try:
            if own.numel():
                as_bytes = list(parts.view(torch.uint8))
                internals.gather_on(
                    self._gloo, as_bytes, own.view(-1).view(torch.uint8), self._left
                )
        except RuntimeError:
            self._gloo = None
            raise ReplayStopped("a peer's replay has ended") from None
        return parts.view(self._size, *own.shape)
