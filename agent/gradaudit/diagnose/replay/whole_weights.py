"""The whole weights that a replay's modules find where training's have shards.

A small model is borrowed at once. In a large one, a weight is borrowed when a module reads it and
again when backward needs it, so the replay holds no more of the model than a sharded step does.
"""

import functools
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

from gradaudit.model.backend import Backend
from gradaudit.model.shards import ShardedWeight, fit_whole
from gradaudit.torch_internals.modules import replace_parameter_table
from gradaudit.torch_internals.saved import show_what_it_unpacks
from gradaudit.torch_internals.tensors import (
    distributed_like,
    is_dtensor,
    local_part,
    reserve_storage_key,
    storage_key,
)

# The latest weights are kept up to this size, for a module that reads its own again and again.
_RECENT_BYTES = 8 << 20


class _Weight(NamedTuple):
    model: Backend
    number: int
    sharded: ShardedWeight


class _SavedView(NamedTuple):
    """What autograd keeps in place of a borrowed weight, or of a view of one."""

    weight: _Weight
    geometry: tuple[Sequence[int], Sequence[int], int]
    distribute: Callable[[Tensor], Tensor] | None


class WholeWeights:
    def __init__(
        self,
        untraced: Callable[[], AbstractContextManager[None]],
        copy_of: Callable[[nn.Module], nn.Module],
        on_leaf: Callable[[Tensor, Tensor], None],
        on_values: Callable[[Tensor, Tensor], None],
        *,
        made_up: bool,
    ) -> None:
        """Each callback is given a real parameter: with the tensor that gathers its gradient in the
        replay, or with one that has its values. Weights that are `made_up` need no peer."""
        self.one_at_a_time = False
        self._untraced, self._copy_of = untraced, copy_of
        self._on_leaf, self._on_values = on_leaf, on_values
        self._made_up = made_up
        self._by_id: dict[int, _Weight] = {}
        self._tables: dict[nn.Module, dict[str, _Weight]] = {}
        self._leaves: dict[_Weight, Tensor] = {}
        self._alive: weakref.WeakValueDictionary[_Weight, Tensor] = weakref.WeakValueDictionary()
        self._recent: deque[Tensor] = deque()
        self._in_storage: dict[int, tuple[_Weight, object]] = {}
        self._noise: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    @contextmanager
    def put_into(self, models: Sequence[Backend], others: Sequence[Backend]) -> Iterator[None]:
        """Put them into the copies of the modules.

        The step may not call the `others` at all, so nothing of theirs is borrowed in advance.
        """
        for model in (*models, *others):
            self._add(model, in_advance=model in models)
        for module, weights in self._tables.items():
            if all(map(self._is_held_whole, weights.values())):
                replace_parameter_table(module, dict, {n: self._get(w) for n, w in weights.items()})
            else:
                replace_parameter_table(module, functools.partial(_Table, self._get), weights)
        self.uncover()
        hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)
        try:
            with hooks if self.one_at_a_time else nullcontext():
                yield
        finally:
            for held in (self._recent, self._leaves, self._noise):
                held.clear()

    def _add(self, model: Backend, *, in_advance: bool) -> None:
        sharded = model.sharded_weights()
        small = fit_whole(sharded)
        whole = self._made_up or (in_advance and small and model.can_borrow())
        self.one_at_a_time |= not (self._made_up or small) and model.can_borrow()
        for number, each in enumerate(sharded):
            weight = _Weight(model, number, each)
            if each.in_forward is not None:
                self._by_id[id(each.in_forward)] = weight
            for module, name in each.holders:
                self._tables.setdefault(self._copy_of(module), {})[name] = weight
            if whole:
                with self._untraced():
                    self._hold_whole(weight)

    def uncover(self) -> None:
        """FSDP1 leaves its own views of the weights in the modules' attributes."""
        for module, weights in self._tables.items():
            for name in weights:
                vars(module).pop(name, None)

    def in_place_of(self, real: Tensor) -> Tensor | None:
        """For a weight that the script has used outside the model."""
        weight = self._by_id.get(id(real))
        return None if weight is None else self._get(weight)

    def _is_held_whole(self, weight: _Weight) -> bool:
        return weight in self._alive and self._alive[weight] is self._leaves.get(weight)

    def _hold_whole(self, weight: _Weight) -> None:
        values = self._make_up(weight) if self._made_up else weight.model.borrow(weight.number)
        leaf = self._alive[weight] = self._new_leaf(weight, values)
        self._on_values(weight.sharded.parameter, leaf)

    def _new_leaf(self, weight: _Weight, values: Tensor) -> Tensor:
        real = weight.sharded.parameter
        leaf = nn.Parameter(_distributed(values, weight.sharded.distribute), real.requires_grad)
        self._leaves[weight] = leaf
        self._on_leaf(real, leaf)
        return leaf

    def _make_up(self, weight: _Weight) -> Tensor:
        """Small numbers, in memory that all weights share under storages of their own."""
        sharded, device = weight.sharded, weight.model.device
        size, kind = math.prod(sharded.shape), (sharded.dtype, device)
        if kind not in self._noise or len(self._noise[kind]) < size:
            pattern = torch.arange(1021, device=device).sin().mul(0.02).to(sharded.dtype)
            self._noise[kind] = pattern.repeat(size // len(pattern) + 1)
        return from_dlpack(self._noise[kind][:size].view(*sharded.shape))

    def _get(self, weight: _Weight) -> Tensor:
        if (whole := self._alive.get(weight)) is not None:
            return whole
        with self._untraced():
            whole = self._alive[weight] = self._borrow(weight)
        self._recent.append(whole)
        while len(self._recent) > 1 and sum(each.nbytes for each in self._recent) > _RECENT_BYTES:
            self._recent.popleft()
        return whole

    def _borrow(self, weight: _Weight) -> Tensor:
        """Its gradient goes to a leaf that takes no memory, since autograd holds on to leaves."""
        sharded, values = weight.sharded, weight.model.borrow(weight.number)
        self._in_storage[storage_key(values)] = (weight, reserve_storage_key(values))
        whole = _distributed(values, sharded.distribute)
        self._on_values(sharded.parameter, whole)
        if sharded.parameter.requires_grad:
            if weight not in self._leaves:  # Adding -0.0 changes no bit.
                self._new_leaf(weight, values.new_full((), -0.0).expand_as(values))
            with torch.enable_grad():
                whole = whole.detach().add_(self._leaves[weight])
        return whole

    def _pack(self, tensor: Tensor) -> Tensor | _SavedView:
        local = local_part(tensor)
        if (known := self._in_storage.get(storage_key(local))) is None:
            with self._untraced():
                return tensor.detach()
        geometry = (local.shape, local.stride(), int(local.storage_offset()))
        distribute = distributed_like(tensor) if is_dtensor(tensor) else None
        return _SavedView(known[0], geometry, distribute)

    @show_what_it_unpacks
    def _unpack(self, saved: Tensor | _SavedView) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        whole = self._get(saved.weight)
        with self._untraced():
            view = local_part(whole).detach().as_strided(*saved.geometry)
            return _distributed(view, saved.distribute)


class _Table(dict[str, Any]):
    """A module's parameters, each of which is borrowed when it is read."""

    def __init__(self, borrow: Callable[[_Weight], Tensor], entries: dict[str, Any]) -> None:
        super().__init__(entries)
        self._borrow = borrow

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        return self._borrow(value) if isinstance(value, _Weight) else value

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        return ((name, self[name]) for name in self)

    def values(self) -> Any:
        return (self[name] for name in self)


def _distributed(local: Tensor, distribute: Callable[[Tensor], Tensor] | None) -> Tensor:
    return local if distribute is None else distribute(local)
