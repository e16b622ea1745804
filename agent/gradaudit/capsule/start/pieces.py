"""The part of each weight that this rank has, however the model is sharded."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradaudit.model.backend import Backend
from gradaudit.model.shards import ShardedWeight
from gradaudit.torch_internals.modules import buffer_table, parameter_table, plain_name
from gradaudit.torch_internals.tensors import (
    has_plain_values,
    is_dtensor,
    is_freed,
    local_part,
    offsets_of,
)


class Piece(NamedTuple):
    """`values` lie at `offsets` in a tensor of this `shape`, or with one offset in its memory."""

    values: Tensor
    offsets: list[int]
    shape: list[int]

    @classmethod
    def whole(cls, tensor: Tensor) -> "Piece":
        return cls(tensor, [0] * tensor.ndim, list(tensor.shape))

    @property
    def is_whole(self) -> bool:
        return self.values.numel() == math.prod(self.shape)

    @property
    def whole_bytes(self) -> int:
        return math.prod(self.shape) * self.values.itemsize

    @property
    def start(self) -> int | None:
        """Its place in the flattened whole, if it lies there in one run."""
        if len(self.offsets) < max(2, len(self.shape)):
            return sum(self.offsets)
        rows = list(self.values.shape[1:]) == self.shape[1:]
        return self.offsets[0] * math.prod(self.shape[1:]) if rows else None

    def fill_from(self, source: "Piece") -> int:
        """Copy what the two have in common, and return how many values that is."""
        ours, theirs = self, source
        if self.values.ndim != source.values.ndim:
            if self.start is None or source.start is None or not self.values.is_contiguous():
                return 0
            ours = Piece(self.values.view(-1), [self.start], self.shape)
            theirs = Piece(source.values.reshape(-1), [source.start], self.shape)
        target, values = ours.values, theirs.values
        for dim, (here, there) in enumerate(zip(ours.offsets, theirs.offsets, strict=True)):
            start = max(here, there)
            length = min(here + target.shape[dim], there + values.shape[dim]) - start
            if length <= 0:
                return 0
            target = target.narrow(dim, start - here, length)
            values = values.narrow(dim, start - there, length)
        return target.copy_(values).numel()


class Held(NamedTuple):
    """A parameter, a buffer or a tensor attribute."""

    module: nn.Module | None
    attribute: str
    tensor: Tensor
    piece: Piece
    # Its number among the back end's sharded weights.
    number: int | None = None


def named_modules(roots: Iterable[nn.Module]) -> dict[nn.Module, str]:
    """With the prefix of each one's tensors. Several roots are told apart by their order."""
    found: dict[nn.Module, str] = {}
    for number, root in enumerate(roots):
        for path, module in root.named_modules(prefix=f"[{number}]" if number else ""):
            found.setdefault(module, f"{plain_name(path)}.".lstrip("."))
    return found


def tensors_of(modules: dict[nn.Module, str], backend: Backend | None) -> dict[str, Held]:
    """By name. A tied weight has only its first."""
    found: dict[str, Held] = {}
    seen: set[object] = set()
    for number, weight in enumerate(backend.sharded_weights() if backend else ()):
        holders = {modules[m] + name: (m, name) for m, name in weight.holders if m in modules}
        for name in sorted(holders)[:1]:
            found[name] = Held(*holders[name], weight.parameter, _piece_of(weight), number)
        seen.update((id(weight.parameter), *weight.holders))
    named = {
        prefix + attribute: (module, attribute, tensor)
        for module, prefix in modules.items()
        for table in (parameter_table(module), buffer_table(module), vars(module))
        for attribute, tensor in table.items()
        if isinstance(tensor, Tensor) and (module, attribute) not in seen
    }
    # A script may train tensors that no module holds.
    loose = ((n, (None, n, x)) for n, x in (backend.network.parameters if backend else {}).items())
    for name, (module, attribute, tensor) in (*sorted(named.items()), *loose):
        own = local_part(tensor)
        readable = has_plain_values(own) and own.layout == torch.strided and not own.is_quantized
        if readable and id(tensor) not in seen and not is_freed(own.data):
            seen.add(id(tensor))
            found[name] = Held(module, attribute, tensor, _piece_in(tensor))
    return found


def _piece_in(tensor: Tensor) -> Piece:
    if not is_dtensor(tensor):
        return Piece.whole(tensor.data)
    return Piece(local_part(tensor).data, offsets_of(tensor), list(tensor.shape))


def _piece_of(weight: ShardedWeight) -> Piece:
    if is_dtensor(weight.parameter):
        return _piece_in(weight.parameter)
    before = itertools.takewhile(lambda rank: rank != dist.get_rank(), weight.lengths)
    start = sum(map(weight.lengths.__getitem__, before))
    return Piece(weight.own.data.view(-1), [start], list(weight.shape))
