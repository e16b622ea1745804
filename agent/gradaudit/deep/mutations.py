"""Saved tensors that change before backward reads them, without PyTorch noticing."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradaudit import graph, nested, sites, torch_internals
from gradaudit.deep.checksums import checksum, compact
from gradaudit.guard import guard
from gradaudit.sites import Place, Stack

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
    # Its memory is shared with NumPy or the like, where no write can be heard.
    shared: bool
    used: bool = False
    write: Write | None = None
    old_value: Tensor | None = None
    between: tuple[Stack, Stack] | None = None


class Mutations:
    def __init__(self, on_change: Callable[[Saved, Tensor], None]) -> None:
        self.keeps_graph = False
        self._on_change = on_change
        self._by_storage: dict[int, list[weakref.ref[Saved]]] = {}
        self._outside: list[tuple[weakref.ref[Saved], Tensor]] = []
        self._next_node = torch_internals.next_node_number()
        self._last_stack: Stack = ()

    def skip_nodes(self) -> None:
        self._next_node = torch_internals.next_node_number()

    def note_new_nodes(self, outputs: Iterable[Tensor]) -> None:
        """Checksum what the nodes made since the last call have saved."""
        first, end = self._next_node, torch_internals.next_node_number()
        self._next_node = end
        if first == end:
            return
        stack = None
        for node in graph.nodes_behind(
            outputs, lambda each: first <= torch_internals.node_number(each) < end
        ):
            records = []
            for position, (name, tensor) in enumerate(torch_internals.saved_tensors(node)):
                statistics = name.startswith(
                    "running_"
                ) and torch_internals.ignores_running_statistics(node)
                if _is_plain(tensor) and not statistics:
                    stack = stack or sites.current_stack()
                    number = torch_internals.node_number(node)
                    records.append(self._record(tensor, position, stack, number))
            if records:
                node.register_prehook(self._checker(records))

    def _record(self, tensor: Tensor, position: int, stack: Stack, node_number: int) -> Saved:
        saved = Saved(
            position,
            torch_internals.storage_key(tensor),
            torch_internals.reserve_storage_key(tensor),
            (tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()),
            checksum(tensor),
            torch_internals.version(tensor),
            stack,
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
        """Narrow an unheard write down to the lines on either side of it."""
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
                if rebinds or checksum(view) != saved.checksum:
                    saved.write = write = write or describe()
                    saved.old_value = before

        return after

    def _unused(self, tensor: Tensor) -> list[Saved]:
        known = self._by_storage.get(torch_internals.storage_key(tensor), ())
        return [saved for reference in known if (saved := reference()) and not saved.used]

    def _checker(self, records: list[Saved]) -> Callable[[Any], None]:
        return lambda gradients: guard(self._check, records, gradients)

    def _check(self, records: list[Saved], gradients: Any) -> None:
        node = torch_internals.running_node()
        now = torch_internals.saved_tensors(node) if node else []
        for saved in records:
            if node is None or saved.used or saved.position >= len(now):
                continue
            saved.used = not self.keeps_graph
            tensor = now[saved.position].tensor
            # A changed version is PyTorch's to report.
            noticed = torch_internals.version(tensor) != saved.version
            if not noticed and checksum(tensor) != saved.checksum:
                if _changes_gradient(node, gradients, tensor, saved.old_value):
                    self._on_change(saved, tensor)

    def wrap_hooks(self, pack: Callable[..., Any], unpack: Callable[..., Any]) -> tuple[Any, Any]:
        """Saving hooks, a checkpoint's among them, switch PyTorch's version check off."""

        def record(tensor: Tensor) -> Saved | None:
            with torch_internals.no_function_modes():
                if not _is_plain(tensor):
                    return None
                number = torch_internals.next_node_number() - 1
                return self._record(tensor, 0, sites.current_stack(), number)

        def check(saved: Saved | None, tensor: Tensor) -> None:
            if saved is None or saved.write is None or saved.old_value is None:
                return
            with torch_internals.no_function_modes():
                # Hooks may hand back a copy, rounded or not, which the write did not reach.
                old = saved.old_value.to(tensor.dtype)
                if old.shape != tensor.shape or not torch.allclose(tensor, old, 0.02, 1e-6, True):
                    self._on_change(saved, tensor)

        def audited_pack(tensor: Tensor) -> Any:
            return guard(record, tensor), pack(tensor)

        def audited_unpack(packed: Any) -> Any:
            tensor = unpack(packed[1])
            guard(check, packed[0], tensor)
            return tensor

        return audited_pack, audited_unpack


def _is_plain(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not ordinary or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return False
    return bool(tensor.numel() and torch_internals.storage_key(tensor) and tensor.data_ptr())


def _view(saved: Saved, sharing: Tensor) -> Tensor:
    dtype, offset, shape, strides = saved.layout
    empty = torch.empty(0, dtype=dtype, device=sharing.device)
    return empty.set_(sharing.untyped_storage(), offset, shape, strides)


def _changes_gradient(node: Node, gradients: Any, tensor: Tensor, old_value: Tensor | None) -> bool:
    """Ask the node itself: many save a tensor for its shape alone, or for an unused gradient."""
    if torch_internals.is_custom(node) or (old_value is None and not tensor.is_floating_point()):
        return True
    if old_value is not None and old_value.shape != tensor.shape:
        return True
    memory = compact(tensor.data)
    current = memory.clone()
    other = current * -0.5 + 0.37 if old_value is None else _like(old_value, memory)
    derivative: Any = node
    with torch.no_grad():
        try:
            as_it_is = [each.clone() for each in nested.find(derivative(*gradients))]
            memory.copy_(other)
            as_it_was = nested.find(derivative(*gradients))
        except RuntimeError:  # Backward is about to raise the same.
            return False
        finally:
            memory.copy_(current)
        pairs = zip(as_it_is, as_it_was, strict=True)
        return not all(_same(a, b) for a, b in pairs)


def _like(value: Tensor, memory: Tensor) -> Tensor:
    return value[tuple(slice(0, size) for size in memory.shape)]


def _same(first: Tensor, second: Tensor) -> bool:
    first, second = first.to_dense(), second.to_dense()
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
