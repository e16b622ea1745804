"""A coarse record of the step under way, from which it can be run again.

A call of a model or of any other module is one entry, and so is each operation of the loss. A
tensor that an entry produced is a slot and not a reference, so no activation lives any longer.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.record.attributes import Attribute
from gradaudit.record.buffers import BufferValue
from gradaudit.record.random_state import RandomState
from gradaudit.record.variables import Variable
from gradaudit.sites import Stack
from gradaudit.tensors import nested
from gradaudit.torch_internals.engine import node_number
from gradaudit.torch_internals.tensors import base_of, node_of, storage_key, version_of

MODEL, CALL, OP, SCALE, BACKWARD = "model", "call", "op", "scale", "backward"

# Inputs are copied up to this size in all, in case the loop overwrites them. The rest are held.
COPIED_BYTES = 32 << 20
_HELD_BYTES = 1 << 30
_MAX_ENTRIES = 16_384
_FIRST_SWEEP_BYTES = 16 << 20
_FIRST_SWEEP_ENTRIES = 256
# What an entry with a random state costs in memory.
_CALL_BYTES = 32 << 10
_NO_VALUE = Tensor()


@dataclass(eq=False, slots=True)
class Slot:
    """A tensor of the step."""

    tensor: "weakref.ref[Tensor] | None" = None
    # The entry that produced it is still on the tape.
    recorded: bool = True
    # A model's gradient could flow back from it, or could before a `detach`.
    from_model: bool = False


@dataclass(eq=False, slots=True)
class ExternalTensor(Slot):
    """A tensor that came from outside the tape: a batch, a label, a parameter."""

    value: Tensor = _NO_VALUE
    name: str = ""
    copied: bool = False
    # A parameter, or a bare tensor that is trained. A replay shares its memory.
    is_weight: bool = False
    requires_grad: bool = False
    # It was computed with gradients before the tape began.
    has_history: bool = False
    # The call inside which it was made, if it left by an attribute or a hook, and its node.
    source: "Entry | None" = None
    node_name: str = ""
    version: int = 0
    storage: int = 0
    # Its strides and its offset in that storage, if it is a view.
    view: tuple[Sequence[int], int] | None = None

    @property
    def overwritten(self) -> bool:
        held = not self.copied and not self.is_weight
        return held and version_of(self.value) != self.version


@dataclass(eq=False, slots=True)
class FunctionCall:
    """A call of one of the script's own functions, which several entries lie in."""

    file: str
    name: str
    arguments: dict[str, Any]


@dataclass(eq=False, slots=True)
class Entry:
    kind: str
    # A function or module, or for a MODEL entry the back end of the wrapper that was called.
    target: Any
    args: Any = ()
    kwargs: Any = field(default_factory=dict)
    inputs: list[Slot] = field(default_factory=list)
    # In the order of `nested.find(result)`. None for a tensor that had a slot already.
    outputs: list[Slot | None] = field(default_factory=list)
    written: list[Slot] = field(default_factory=list)
    stack: Stack = ()
    grad_enabled: bool = True
    # The dtype of each device type for which autocast is on.
    autocast: dict[str, torch.dtype] = field(default_factory=dict)
    random: RandomState | None = None
    generator_state: Tensor | None = None
    buffers: Iterable[BufferValue] = ()
    # The audited models that ran inside, with the number of updates each had had.
    models: dict[Any, int] = field(default_factory=dict)
    training: bool | None = None
    # Lightning points `forward` elsewhere for the length of one call.
    forward: Callable[..., Any] | None = None
    contains_backward: bool = False
    # It was heard only because the mode was on before the model's call.
    early: bool = False
    # DDP's buffer broadcast raised version counters, as it does in older releases.
    sync_wrote: bool = False
    loss: Tensor | None = None
    inside: FunctionCall | None = None
    attributes: Sequence[Attribute] = ()
    variables: Sequence[Variable] = ()
    first_node: int = 0
    end_node: int = 0
    # How many operations the trail had by then.
    moment: int = 0
    number: int = 0
    size: int = 0

    @property
    def module(self) -> nn.Module | None:
        """The module that it calls, if it calls one."""
        called = next(iter(self.target.network.roots), None) if self.kind == MODEL else self.target
        return called if isinstance(called, nn.Module) else None

    @property
    def longest(self) -> int:
        """How long a list among its arguments may be. A module may be handed a whole data set."""
        return nested.ANY_LENGTH if self.kind in (OP, BACKWARD) else nested.LONGEST


class Tape:
    def __init__(self, is_trained: Callable[[Tensor], bool]) -> None:
        self._is_trained = is_trained
        self.entries: list[Entry] = []
        self.next_number = 0
        # The script has computed with gradients before calling the model.
        self.began_late = False
        # Why entries that a backward could still need were dropped, or an empty string.
        self.limit_passed = ""
        self._slots: dict[int, Slot] = {}
        self._versions: dict[int, int] = {}
        self._bytes = self._copied = 0
        self._sweep_at = (_FIRST_SWEEP_ENTRIES, _FIRST_SWEEP_BYTES)

    def is_weight(self, tensor: Tensor) -> bool:
        if type(tensor) is not Tensor and isinstance(tensor, nn.Parameter):
            return True
        return tensor.requires_grad and node_of(tensor) is None and self._is_trained(tensor)

    def learn_whether_it_begins_late(self) -> None:
        """Call it with a backward as the last entry."""
        if not self.began_late and any(entry.early for entry in self.entries):
            needed = needed_for(self.entries, self.entries[-1:])
            self.began_late = any(entry.early for entry in needed)

    def slot_of(self, tensor: Tensor) -> Slot | None:
        slot = self._slots.get(id(tensor))
        if slot is None or not slot.recorded:
            return None
        known = slot.tensor() if slot.tensor else getattr(slot, "value", None)
        if known is not tensor:
            return None
        changed = self._versions.get(id(tensor), -1) not in (-1, version_of(tensor))
        return None if changed else slot

    def producer_of(self, tensor: Tensor) -> Slot | None:
        """The slot of the entry's result that this tensor is, or is a view of."""
        slots = (self.slot_of(each) for each in (tensor, base_of(tensor)) if each is not None)
        return next((slot for slot in slots if type(slot) is Slot), None)

    def take_in(self, entry: Entry, value: Any, name: str = "") -> Any:
        """Return `value` with slots for its tensors, which become inputs of `entry`."""

        def to_slot(tensor: Tensor, path: str) -> Slot:
            slot = self.slot_of(tensor) or self._add_external(entry, tensor, path)
            entry.inputs.append(slot)
            return slot

        if not name:
            return nested.replace(value, Tensor, to_slot)
        return nested.replace_in_arguments(value, to_slot, name, entry.longest)

    def _add_external(self, entry: Entry, tensor: Tensor, name: str) -> ExternalTensor:
        external = ExternalTensor(value=tensor, name=name, requires_grad=tensor.requires_grad)
        external.is_weight = self.is_weight(tensor)
        if not external.is_weight:
            size = tensor.numel() * tensor.element_size()
            if type(tensor) is Tensor:  # A subclass is held as it is: its code must not run.
                external.copied = self._copied + size <= COPIED_BYTES
                external.value = _copy(tensor) if external.copied else tensor.detach()
            external.tensor = weakref.ref(tensor)
            external.storage = storage_key(tensor)
            if external.storage and base_of(tensor) is not None and _has_strides(tensor):
                external.view = tensor.stride(), int(tensor.storage_offset())
            if (node := node_of(tensor)) is not None:
                external.has_history, external.node_name = True, node.name()
                number = node_number(node)
                made_in = (e for e in reversed(self.entries) if e.first_node <= number < e.end_node)
                external.source = next(made_in, None)
                self.began_late |= external.source is None
            external.version = self._versions[id(tensor)] = version_of(tensor)
            self._copied += size * external.copied
            entry.size += size
        self._slots[id(tensor)] = external
        return external

    def add(self, entry: Entry) -> None:
        count, size = self._sweep_at
        entry.number, self.next_number = self.next_number, self.next_number + 1
        entry.size += _CALL_BYTES * (entry.random is not None)
        self.entries.append(entry)
        self._bytes += entry.size
        if len(self.entries) > count or self._bytes > size:
            self._sweep()

    def give_out(self, entry: Entry, tensors: Iterable[Tensor], from_model: bool) -> None:
        for tensor in tensors:
            slot = None
            if self.slot_of(tensor) is None and not self.is_weight(tensor):
                slot = self._slots[id(tensor)] = Slot(weakref.ref(tensor), True, from_model)
                self._versions.pop(id(tensor), None)
            entry.outputs.append(slot)

    def note_written(self, tensors: Iterable[Tensor]) -> None:
        """The tape has this write, so the tensors keep their slots."""
        for tensor in tensors:
            if id(tensor) in self._versions:
                self._versions[id(tensor)] = version_of(tensor)

    def forget_external(self) -> None:
        """The loop may now refill its batch unseen, so the next use is a new tensor."""
        self._slots = {key: slot for key, slot in self._slots.items() if type(slot) is Slot}
        self._versions.clear()

    def drop_before(self, number: int) -> None:
        if self.entries and self.entries[-1].number >= number:
            self._keep(needed_for(self.entries, [e for e in self.entries if e.number >= number]))
            return
        for entry in self.entries:
            _drop(entry)
        self.entries, self._slots, self._versions = [], {}, {}
        self._bytes = self._copied = 0
        self._sweep_at, self.limit_passed = (_FIRST_SWEEP_ENTRIES, _FIRST_SWEEP_BYTES), ""

    def _sweep(self) -> None:
        """Drop what no backward can need any more, and then the oldest if it is still too much."""
        ends = [entry for entry in self.entries if _may_matter(entry)] + self.entries[-1:]
        kept = needed_for(self.entries, ends)
        size = sum(entry.size for entry in kept)
        start = 0
        while start < len(kept) - 1 and (len(kept) - start > _MAX_ENTRIES or size > _HELD_BYTES):
            size -= kept[start].size
            start += 1
            self.limit_passed = (
                f"the step is longer than the {_MAX_ENTRIES:,} calls and"
                f" {_HELD_BYTES >> 20:,} MB of inputs that are recorded"
            )
        self._keep(kept[start:])

    def _keep(self, kept: list[Entry]) -> None:
        for entry in set(self.entries).difference(kept):
            _drop(entry)
        used = {slot for entry in kept for slot in (*entry.inputs, *entry.outputs)}
        self.entries = kept
        self._slots = {key: slot for key, slot in self._slots.items() if slot in used}
        self._versions = {key: v for key, v in self._versions.items() if key in self._slots}
        self._copied = sum(
            s.value.nbytes for s in used if isinstance(s, ExternalTensor) and _dense_copy(s)
        )
        self._bytes = sum(entry.size for entry in kept)
        self._sweep_at = (
            _FIRST_SWEEP_ENTRIES + 2 * len(kept),
            _FIRST_SWEEP_BYTES + 3 * self._bytes // 2,
        )


def _copy(tensor: Tensor) -> Tensor:
    return (tensor.detach() if tensor.requires_grad else tensor).clone()


def _has_strides(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested


def _drop(entry: Entry) -> None:
    for slot in filter(None, entry.outputs):
        slot.recorded = False
    entry.inputs = []  # A later entry may still name it as a source.


def _dense_copy(external: ExternalTensor) -> bool:
    return (
        external.copied and external.value.layout == torch.strided and not external.value.is_nested
    )


def _may_matter(entry: Entry) -> bool:
    alive = (slot.tensor() for slot in entry.outputs if slot and slot.tensor)
    return entry.kind == BACKWARD or any(t is not None and t.requires_grad for t in alive)


def needed_for(entries: list[Entry], ends: Iterable[Entry]) -> list[Entry]:
    """`ends`, the entries that they draw on, and those that write into what they draw on."""
    producer = {slot: entry for entry in entries for slot in entry.outputs if slot}
    externals = (
        slot for entry in entries for slot in entry.inputs if isinstance(slot, ExternalTensor)
    )
    producer |= {external: external.source for external in externals if external.source is not None}
    needed: set[Entry] = set()
    used: set[Slot] = set()
    pending = list(ends)
    while pending:
        while pending:
            entry = pending.pop()
            if entry not in needed:
                needed.add(entry)
                used.update(entry.inputs, filter(None, entry.outputs))
                pending.extend(producer[slot] for slot in entry.inputs if slot in producer)
        # A tensor that came from a used one may be a view of it.
        derived = set(used)
        for entry in entries:
            if entry not in needed:
                if not derived.isdisjoint(entry.written):
                    pending.append(entry)
                elif entry.kind == OP and entry.inputs and entry.inputs[0] in derived:
                    if entry.target not in (Tensor.clone, torch.clone):
                        derived.update(filter(None, entry.outputs))
    return [entry for entry in entries if entry in needed]
