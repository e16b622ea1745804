"""Checksums of what autograd saves, and the writes that reach it before backward does."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradaudit import sites
from gradaudit.detectors.silent_mutation.checksums import checksum
from gradaudit.detectors.silent_mutation.probing import changes_gradient, derivative, differ
from gradaudit.sites import Place, Stack
from gradaudit.tensors import graph
from gradaudit.torch_internals.engine import is_custom, next_node_number, node_number, running_node
from gradaudit.torch_internals.saved import is_unread_statistic, saved_tensors
from gradaudit.torch_internals.tensors import is_freed, reserve_storage_key, storage_key, version_of

T = TypeVar("T")

_WATCHED_OUTSIDE = 16


class Write(NamedTuple):
    writer: str
    place: Place
    op: str | None = None


@dataclass(eq=False)
class Saved:
    """It belongs to its node's hook, so it lives as long as the graph does."""

    position: int
    storage: int
    reservation: object
    layout: tuple[torch.dtype, int, Sequence[int], Sequence[int]]
    checksum: int
    version: int
    stack: Stack
    node_number: int
    # Its memory is shared with NumPy or the like, where no write can be intercepted.
    shared: bool
    used: bool = False
    write: Write | None = None
    old_value: Tensor | None = None
    written_checksum: int | None = None
    between: tuple[Stack, Stack] | None = None


@dataclass(eq=False, slots=True)
class _Packed:
    """What the script's saving hook made of a tensor."""

    inner: Any
    unpack: Callable[..., Any]
    saved: Saved | None = None
    # Unpacked for a probe, and kept for the node's real run.
    lent: Tensor | None = None


class Mutations:
    def __init__(
        self, on_change: Callable[[Saved, Tensor], None], guarded: Callable[..., None]
    ) -> None:
        """`guarded` runs the hooks that torch calls, and absorbs their errors."""
        self._guarded = guarded
        self._keeps_graph = False
        self._on_change = on_change
        self._by_storage: dict[int, list[weakref.ref[Saved]]] = {}
        self._outside: list[tuple[weakref.ref[Saved], Tensor]] = []
        self._next_node = next_node_number()
        self._last_stack: Stack = ()
        # Tensors that hooks have packed since the last operation.
        self._packed: list[Saved] = []
        self._probing: list[_Packed] | None = None
        self._distinct: dict[Any, Any] = {}

    def _shared(self, value: T) -> T:
        """Layers repeat their layouts and lines, and each object kept slows Python's collector."""
        known: T = self._distinct.setdefault(value, value)
        return known

    def before_backward(self, keeps_graph: bool) -> None:
        self._keeps_graph = keeps_graph
        self.look_outside()

    def skip_nodes(self) -> None:
        self._next_node = next_node_number()

    def note_new_nodes(self, outputs: Iterable[Tensor]) -> None:
        """Checksum what the nodes made since the last call have saved."""
        first, end = self._next_node, next_node_number()
        self._next_node = end
        packed, self._packed = tuple(self._packed), []
        if first == end:
            return
        stack = None
        new = graph.nodes_behind(outputs, lambda each: first <= node_number(each) < end)
        for node in itertools.islice(new, end - first):
            records = []
            for position, (name, tensor) in enumerate(saved_tensors(node)):
                if _is_plain(tensor) and not is_unread_statistic(node, name):
                    stack = stack or sites.current_stack(until_user=True)
                    records.append(self._record(tensor, position, stack, end - 1))
            if records or packed:
                check = self._shared(self._check)
                node.register_prehook(functools.partial(self._guarded, check, records, packed))

    def _record(self, tensor: Tensor, position: int, stack: Stack, node_number: int) -> Saved:
        layout = (tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())
        saved = Saved(
            position,
            storage_key(tensor),
            reserve_storage_key(tensor),
            self._shared(layout),
            checksum(tensor),
            version_of(tensor),
            self._shared(stack),
            node_number,
            shared=not tensor.untyped_storage().resizable(),
        )
        self._by_storage.setdefault(saved.storage, []).append(weakref.ref(saved))
        if saved.shared:
            self._watch_outside(saved, tensor)
        return saved

    def note_shared(self, tensor: Tensor) -> None:
        """The script has taken a NumPy view of this tensor."""
        for saved in self._unused(tensor):
            saved.shared = True
            self._watch_outside(saved, _view(saved, tensor))

    def _watch_outside(self, saved: Saved, tensor: Tensor) -> None:
        if len(self._outside) < _WATCHED_OUTSIDE:
            self._outside.append((weakref.ref(saved), tensor.detach()))
            self._last_stack = sites.current_stack()

    def look_outside(self) -> None:
        """Narrow an unseen write down to the lines on either side of it."""
        if not self._outside:
            return
        stack, watched = sites.current_stack(), []
        for reference, tensor in self._outside:
            saved = reference()
            if saved is None or saved.used or saved.write is not None:
                continue
            if checksum(tensor) == saved.checksum:
                watched.append((reference, tensor))
            else:
                saved.between = (self._last_stack, stack)
        self._outside, self._last_stack = watched, stack

    def before_write(
        self, targets: Iterable[Tensor], describe: Callable[[], Write], *, rebinds: bool = False
    ) -> Callable[[], None] | None:
        """Return what to call after the write, if it may touch a saved tensor."""
        intact = [
            (saved, view, view.clone())
            for target in targets
            for saved in self._unused(target)
            if saved.write is None and checksum(view := _view(saved, target)) == saved.checksum
        ]
        if not intact:
            return None

        def after() -> None:
            write = None
            for saved, view, before in intact:
                if (now := checksum(view)) != saved.checksum or rebinds:
                    saved.write = write = write or describe()
                    saved.old_value, saved.written_checksum = before, None if rebinds else now

        return after

    def _unused(self, tensor: Tensor) -> list[Saved]:
        known = self._by_storage.get(storage_key(tensor), ())
        known = () if known and is_freed(tensor) else known
        return [saved for reference in known if (saved := reference()) and not saved.used]

    def _check(self, records: list[Saved], packed: Sequence[Saved], gradients: Any) -> None:
        node = running_node()
        written = packed and any(saved.write is not None for saved in packed)
        if written and node is not None and not is_custom(node):
            self._probe_packed(node, gradients)
        now = saved_tensors(node) if node else []
        for saved in records:
            if node is None or saved.used or saved.position >= len(now):
                continue
            saved.used = not self._keeps_graph
            tensor = now[saved.position].tensor
            # A changed version is PyTorch's to report.
            noticed = version_of(tensor) != saved.version
            if not noticed and not is_freed(tensor) and checksum(tensor) != saved.checksum:
                if changes_gradient(node, gradients, tensor, saved.old_value):
                    self._on_change(saved, tensor)

    def wrap_hooks(self, pack: Callable[..., Any], unpack: Callable[..., Any]) -> tuple[Any, Any]:
        """Saving hooks, a checkpoint's among them, switch PyTorch's version check off."""

        def audited_pack(tensor: Tensor) -> _Packed:
            packed = _Packed(pack(tensor), unpack)
            self._guarded(self._record_packed, packed, tensor)
            return packed

        def audited_unpack(packed: _Packed) -> Any:
            tensor = packed.unpack(packed.inner) if packed.lent is None else packed.lent
            if self._probing is not None:  # A checkpoint hands out each tensor only once.
                packed.lent = tensor
                self._probing.append(packed)
            elif packed.lent is not None:
                packed.lent = None
            else:
                self._guarded(self._check_unprobed, packed, tensor)
            return tensor

        return audited_pack, audited_unpack

    def _record_packed(self, packed: _Packed, tensor: Tensor) -> None:
        if _is_plain(tensor):
            number = next_node_number() - 1
            packed.saved = self._record(tensor, 0, sites.current_stack(until_user=True), number)
            self._packed.append(packed.saved)

    def _check_unprobed(self, packed: _Packed, tensor: Tensor) -> None:
        if packed.saved is not None and _shows_the_write(packed.saved, tensor):
            self._on_change(packed.saved, tensor)

    def _probe_packed(self, node: Node, gradients: Any) -> None:
        unpacked: list[_Packed] = []
        self._probing = unpacked
        try:
            as_it_is = derivative(node, gradients)
            for packed in list(dict.fromkeys(unpacked)):
                saved, tensor = packed.saved, packed.lent
                if saved is not None and tensor is not None and _shows_the_write(saved, tensor):
                    packed.lent = saved.old_value
                    as_it_was = derivative(node, gradients)
                    packed.lent = tensor
                    if differ(as_it_is, as_it_was):
                        self._on_change(saved, tensor)
        finally:
            self._probing = None


def _shows_the_write(saved: Saved, tensor: Tensor) -> bool:
    """Hooks may hand back a copy, rounded or not, which the write did not reach."""
    if saved.old_value is None:
        return False
    old = saved.old_value.to(tensor.dtype)
    if old.shape != tensor.shape or checksum(tensor) == saved.written_checksum:
        return True
    return not torch.allclose(tensor, old, rtol=0.02, atol=1e-6, equal_nan=True)


def _is_plain(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not ordinary or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return False
    return bool(tensor.numel() and tensor.data_ptr() and tensor.untyped_storage().nbytes())


def _view(saved: Saved, sharing: Tensor) -> Tensor:
    dtype, offset, shape, strides = saved.layout
    empty = torch.empty(0, dtype=dtype, device=sharing.device)
    return empty.set_(sharing.untyped_storage(), offset, shape, strides)
