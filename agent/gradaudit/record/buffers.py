"""Copies of a model's buffers: for a replay to start from, and for a skipped step to go back to."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradaudit.measure.flat_copies import FlatCopies
from gradaudit.record.held_values import is_plain
from gradaudit.torch_internals.modules import buffer_table
from gradaudit.torch_internals.tensors import has_plain_values, version_of, versions_of

# A larger buffer is copied only once it has been seen to change. Most are constant masks.
ALWAYS_COPIED = 1 << 16
# Buffers up to this size are copied together, unless the script keeps replacing them.
_PACKED = 1 << 13
_REPLACEMENTS = 2
_SHAPE = operator.attrgetter("shape")


class BufferValue(NamedTuple):
    module: nn.Module
    name: str
    buffer: Tensor
    value: Tensor
    version: int


class _Pack:
    """Small buffers that stay where they are, as a normalisation's statistics do."""

    def __init__(self, named: list[tuple[nn.Module, str, Tensor]]) -> None:
        self.named = sorted(named, key=lambda each: str(each[2].dtype))
        self.buffers = [buffer for _, _, buffer in self.named]
        self.flat = FlatCopies([each.data.view(-1) for each in self.buffers])
        self._modules = [module for module, _, _ in self.named]
        self._names = [name for _, name, _ in self.named]
        self._addresses = list(map(Tensor.data_ptr, self.buffers))
        self.shapes = list(map(_SHAPE, self.buffers))

    def is_intact(self) -> bool:
        now = map(dict.get, map(buffer_table, self._modules), self._names)
        return (
            all(map(operator.is_, now, self.buffers))
            and list(map(Tensor.data_ptr, self.buffers)) == self._addresses
            and list(map(_SHAPE, self.buffers)) == self.shapes
        )

    def replaced(self) -> Iterator[tuple[nn.Module, str]]:
        for (module, name, buffer), address in zip(self.named, self._addresses, strict=True):
            if buffer_table(module).get(name) is not buffer or buffer.data_ptr() != address:
                yield module, name


@dataclass(frozen=True, slots=True)
class BufferCopy:
    """It is taken apart only when it is read, which a healthy step never does."""

    pack: _Pack
    packed: list[Tensor]
    others: list[BufferValue]
    # Those of the packed buffers come first.
    versions: list[int]

    def __iter__(self) -> Iterator[BufferValue]:
        pack = self.pack
        parts = zip(
            pack.named, pack.flat.split(self.packed), pack.shapes, self.versions, strict=False
        )
        for named, flat, shape, version in parts:
            yield BufferValue(*named, flat.view(shape).clone(), version)
        yield from self.others


class Buffers:
    def __init__(self, root: nn.Module) -> None:
        self._owners = [each for each in root.modules() if buffer_table(each)]
        self._first_versions: dict[tuple[int, str], int] = {}
        self._replacements: Counter[tuple[int, str]] = Counter()
        self._count = 0
        self._pack = _Pack([])
        self._others: list[tuple[nn.Module, str]] = []

    def __bool__(self) -> bool:
        return bool(self._owners)

    def copy(self, *, everything: bool = False) -> BufferCopy:
        count = sum(map(len, map(buffer_table, self._owners)))
        if count != self._count or not self._pack.is_intact():
            self._count = count
            self._pack_anew()
        others = [
            BufferValue(module, name, buffer, buffer.detach().clone(), version_of(buffer))
            for module, name in self._others
            if (buffer := buffer_table(module).get(name)) is not None
            and has_plain_values(buffer)
            and (everything or buffer.numel() <= ALWAYS_COPIED or self._changes(module, name))
        ]
        versions = versions_of(self._pack.buffers) + [each.version for each in others]
        return BufferCopy(self._pack, self._pack.flat.copy(), others, versions)

    def _pack_anew(self) -> None:
        self._replacements.update((id(module), name) for module, name in self._pack.replaced())
        packed, self._others = [], []
        for module in self._owners:
            for name, buffer in buffer_table(module).items():
                stays = self._replacements[id(module), name] < _REPLACEMENTS
                if buffer is not None and stays and _can_be_packed(buffer):
                    packed.append((module, name, buffer))
                else:
                    self._others.append((module, name))
        self._pack = _Pack(packed)

    def _changes(self, module: nn.Module, name: str) -> bool:
        version = version_of(getattr(module, name))
        return self._first_versions.setdefault((id(module), name), version) != version


def _can_be_packed(buffer: Tensor) -> bool:
    if not is_plain(buffer) or buffer.is_quantized or buffer.is_inference():
        return False
    dense = buffer.is_contiguous() and not (buffer.is_conj() or buffer.is_neg())
    return dense and 0 < buffer.numel() <= _PACKED and bool(buffer.data_ptr())


def restore(copies: Iterable[Iterable[BufferValue]]) -> None:
    with torch.no_grad():
        for module, name, buffer, value, _ in itertools.chain(*copies):
            if buffer.shape == value.shape:
                buffer.data.copy_(value)
            buffer_table(module)[name] = buffer
