"""Copies of the tensors that modules hold besides their parameters.

A replay starts from them, and a skipped step goes back to them. A healthy step runs no Python code
for any one of them, and takes a few kernels for all.
"""

import itertools
import math
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradaudit.measure.flat_copies import FlatCopies
from gradaudit.record.held_values import is_plain
from gradaudit.torch_internals.modules import buffer_table
from gradaudit.torch_internals.tensors import (
    has_plain_values,
    is_freed,
    owns_its_memory,
    version_of,
    versions_of,
)

# A larger buffer is copied only once it has been seen to change. Most are constant masks.
ALWAYS_COPIED = 1 << 16
# Tensors are copied together, unless the script has replaced them this often.
_REPLACEMENTS = 2
_SHAPE = operator.attrgetter("shape")

# The position of a module in its model, and the name of one of its tensors.
Place = tuple[int, str]


class SavedTensor(NamedTuple):
    module: nn.Module
    name: str
    tensor: Tensor
    value: Tensor
    version: int


class _Pack:
    """Small tensors that stay where they are, as a normalisation's statistics do."""

    def __init__(self, found: dict[Place, Tensor]) -> None:
        self.places = sorted(found, key=lambda place: str(found[place].dtype))
        self.tensors = [found[place] for place in self.places]
        self.flat = FlatCopies([each.data.view(-1) for each in self.tensors])
        self.owners = [owner for owner, _ in self.places]
        self.names = [name for _, name in self.places]
        self.addresses = list(map(Tensor.data_ptr, self.tensors))
        self.shapes = list(map(_SHAPE, self.tensors))


class TensorCopy(NamedTuple):
    """It is taken apart only when it is read, which a healthy step never does."""

    modules: Sequence["weakref.ref[nn.Module]"]
    pack: _Pack
    packed: list[Any]
    others: list[tuple[Place, Tensor, Tensor]]
    # Those of the packed tensors come first.
    versions: list[int]

    def saved(self) -> Iterator[SavedTensor]:
        pack = self.pack
        values = map(Tensor.clone, map(Tensor.view, pack.flat.split(self.packed), pack.shapes))
        packed = zip(pack.places, pack.tensors, values, strict=True)
        pairs = zip(itertools.chain(packed, self.others), self.versions, strict=True)
        for ((owner, name), tensor, value), version in pairs:
            if (module := self.modules[owner]()) is not None:
                yield SavedTensor(module, name, tensor, value, version)


class TensorCopier:
    """Copies some entries of the modules' tables of buffers, or of attributes."""

    def __init__(self, modules: Sequence["weakref.ref[nn.Module]"], *, largest: int | None) -> None:
        """With no `largest`, larger tensors are copied too, once they have changed."""
        self._modules, self._largest = modules, largest
        self._places: Sequence[Place] = ()
        self._pack = _Pack({})
        self._others: list[Place] = []
        self._first_versions: dict[Place, int] = {}
        self._replacements: Counter[Place] = Counter()

    def copy(self, tables: Sequence[Any], places: Sequence[Place], everything: bool) -> TensorCopy:
        """`places` must be the same object for as long as it has not changed."""
        pack = self._pack
        now = map(dict.get, map(tables.__getitem__, pack.owners), pack.names)
        if not (
            places is self._places
            and all(map(operator.is_, now, pack.tensors))
            and list(map(Tensor.data_ptr, pack.tensors)) == pack.addresses
            and list(map(_SHAPE, pack.tensors)) == pack.shapes
        ):
            pack = self._pack_anew(tables, places)
        others, versions = [], versions_of(pack.tensors)
        for place in self._others:
            tensor = tables[place[0]].get(place[1])
            if isinstance(tensor, Tensor) and self._is_wanted(place, tensor, everything):
                others.append((place, tensor if everything else _GONE, tensor.detach().clone()))
                versions.append(version_of(tensor))
        return tuple.__new__(TensorCopy, (self._modules, pack, pack.flat.copy(), others, versions))

    def _is_wanted(self, place: Place, tensor: Tensor, everything: bool) -> bool:
        if tensor.numel() > (self._largest or ALWAYS_COPIED) and not everything:
            version = version_of(tensor)
            if self._largest or self._first_versions.setdefault(place, version) == version:
                return False
        return has_plain_values(tensor) and not is_freed(tensor)

    def _pack_anew(self, tables: Sequence[Any], places: Sequence[Place]) -> _Pack:
        old = self._pack
        for place, tensor, address in zip(old.places, old.tensors, old.addresses, strict=True):
            moved = tables[place[0]].get(place[1]) is not tensor or tensor.data_ptr() != address
            self._replacements[place] += moved
        found = {place: tables[place[0]].get(place[1]) for place in places}
        stays = (place for place in places if self._replacements[place] < _REPLACEMENTS)
        packed = {place: found[place] for place in stays if self._can_be_packed(found[place])}
        self._places, self._pack = places, _Pack(packed)
        self._others = [place for place in places if place not in packed]
        return self._pack

    def _can_be_packed(self, tensor: Any) -> bool:
        if not is_plain(tensor) or tensor.is_quantized or tensor.is_inference():
            return False
        dense = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        small = 0 < tensor.numel() <= (self._largest or ALWAYS_COPIED)
        own = not tensor.requires_grad and owns_its_memory(tensor)
        return bool(dense and small and own and tensor.data_ptr())


# Holding a tensor that a module has replaced could keep its whole graph alive.
_GONE = Tensor()


class Buffers:
    """The buffers of a model, those that its forward registers later included."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        tables = [(each, buffer_table(each)) for each in modules]
        tables = [(each, table) for each, table in tables if isinstance(table, dict)]
        self._tables = [table for _, table in tables]
        self._copier = TensorCopier([weakref.ref(each) for each, _ in tables], largest=None)
        self._places: list[Place] = []

    def copy(self, *, everything: bool = False) -> TensorCopy | None:
        tables = self._tables
        if sum(map(len, tables)) != len(self._places):
            self._places = [(owner, name) for owner, table in enumerate(tables) for name in table]
        return self._copier.copy(tables, self._places, everything) if self._places else None

    def checkpoint(self) -> Callable[[], None]:
        """Return what puts every buffer back as it is now. One that comes later loses its NaN."""
        copy = self.copy(everything=True)

        def go_back() -> None:
            saved = list(copy.saved()) if copy else []
            _restore(saved)
            restored = {id(each.tensor) for each in saved}
            for buffer in (each for table in self._tables for each in table.values()):
                if id(buffer) not in restored and is_plain(buffer) and buffer.is_floating_point():
                    buffer.data.nan_to_num_(0.0, math.inf, -math.inf)

        return go_back


def _restore(saved: Iterable[SavedTensor]) -> None:
    with torch.no_grad():
        for module, name, buffer, value, _ in saved:
            if buffer.shape == value.shape:
                buffer.data.copy_(value)
            buffer_table(module)[name] = buffer
