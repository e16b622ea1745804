"""While a rank replays a sharded model, its peers lend it their pieces of each weight on request.

The pieces go through a Gloo group of their own, on the host, which ends at a deadline. A thread
does the lending, so a rank can replay and lend at once, and no replay depends on another's course.
"""

import contextlib
import threading
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradaudit.deadline import Deadline, ReplayStopped
from gradaudit.guard import guard
from gradaudit.model.shards import ShardedWeight
from gradaudit.torch_internals.distributed import gloo_group
from gradaudit.torch_internals.tensors import has_plain_values

_REQUEST, _ANSWER = 1, 2
_FINISHED = (-1, -1, -1)
# Streams come from one pool for each priority, and FSDP and NCCL take theirs from 0 and -1.
_OWN_PRIORITY = -3


class Loan:
    def __init__(
        self,
        key: str,
        ranks: Sequence[int],
        borrowers: Sequence[int],
        weights: Mapping[int, Sequence[ShardedWeight]],
        deadline: Deadline,
    ) -> None:
        """All of `ranks` make one together. `weights` has each model under a number they share."""
        self.weights = weights
        self._places = {rank: place for place, rank in enumerate(ranks)}
        self._rank = dist.get_rank()
        self._deadline = deadline
        self._borrows = self._rank in borrowers
        # A transfer was cut short, so the next answer might be the rest of it.
        self._broken = False
        self._gloo: Any = None
        with contextlib.suppress(RuntimeError):
            self._gloo = gloo_group(key, self._places[self._rank], len(ranks), self._left)
        self._lenders = [
            threading.Thread(
                target=guard, args=(self._lend, each), name="gradaudit-loan", daemon=True
            )
            for each in borrowers
            if each != self._rank and self._gloo is not None
        ]
        for thread in self._lenders:
            thread.start()

    @property
    def _left(self) -> timedelta:
        return timedelta(seconds=min(max(self._deadline.left, 0.05), 86_400))

    def borrow(self, model: int, index: int, device: torch.device) -> Tensor:
        weight = self.weights[model][index]
        if not has_plain_values(weight.own):
            raise ReplayStopped("the shards are of a tensor subclass, which cannot be lent")
        if self._gloo is None or self._broken or not weight.lengths.keys() <= self._places.keys():
            raise ReplayStopped("it could not reach the ranks that have the other shards")
        whole = torch.empty(tuple(weight.shape), dtype=weight.dtype, device="cpu")
        lengths = list(weight.lengths.values())
        pieces = (whole.view(-1) if weight.dim is None else whole).split(lengths, weight.dim or 0)
        self._broken = True
        for rank, piece in zip(weight.lengths, pieces, strict=True):
            if piece.numel() and rank == self._rank:
                piece.copy_(weight.own)
            elif piece.numel():
                self._receive(piece, rank, (model, index, piece.nbytes))
        self._broken = False
        whole = whole.to(device)
        return whole.as_strided(weight.shape, weight.strides).detach() if weight.strides else whole

    def _receive(self, piece: Tensor, lender: int, request: tuple[int, int, int]) -> None:
        has_it, received = torch.zeros(1, dtype=torch.bool, device="cpu"), piece.contiguous()
        try:
            self._send(torch.tensor(request, device="cpu"), lender, _REQUEST)
            self._recv(has_it, lender, _ANSWER)
            if not has_it:
                raise ReplayStopped(f"rank {lender} has another shard than was expected")
            self._recv(received, lender, _ANSWER)
        except RuntimeError:
            self._deadline.check()
            raise ReplayStopped(f"rank {lender} has stopped lending its shards") from None
        if received is not piece:
            piece.copy_(received)

    def _lend(self, borrower: int) -> None:
        request = torch.zeros(len(_FINISHED), dtype=torch.int64, device="cpu")
        with contextlib.suppress(RuntimeError):  # The borrower is gone, or the time is up.
            while True:
                self._recv(request, borrower, _REQUEST)
                model, index, size = request.tolist()
                if (model, index, size) == _FINISHED:
                    return
                piece = self._piece(model, index)
                # Gloo ends the process when sizes differ, so they are compared first.
                has_it = piece is not None and piece.nbytes == size
                self._send(torch.tensor([has_it], device="cpu"), borrower, _ANSWER)
                if piece is not None and has_it:
                    self._send(piece, borrower, _ANSWER)

    def _piece(self, model: int, index: int) -> Tensor | None:
        if index >= len(weights := self.weights.get(model, ())):
            return None
        own = weights[index].own
        # Training's stream may be waiting in a collective for the very rank that borrows.
        with (
            torch.cuda.stream(torch.cuda.Stream(own.device, priority=_OWN_PRIORITY))
            if own.is_cuda
            else contextlib.nullcontext()
        ):
            return own.cpu().to(weights[index].dtype).contiguous()

    def _send(self, tensor: Tensor, rank: int, tag: int) -> None:
        self._gloo.send([_as_bytes(tensor)], self._places[rank], tag).wait(self._left)

    def _recv(self, tensor: Tensor, rank: int, tag: int) -> None:
        self._gloo.recv([_as_bytes(tensor)], self._places[rank], tag).wait(self._left)

    def end(self) -> None:
        """Return when no peer needs this rank's shards any more, or at the deadline."""
        if self._borrows and self._gloo is not None:
            for rank in self._places.keys() - {self._rank}:
                with contextlib.suppress(RuntimeError):
                    self._send(torch.tensor(_FINISHED, device="cpu"), rank, _REQUEST)
        for thread in self._lenders:
            thread.join()
        self._gloo = None


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
