"""What the log is made of: an entry for each call, and a slot for each tensor.

A call of a model or of any other module is one entry, and so is each operation outside them. A
tensor that an entry of the step produced is a slot and not a reference, so no activation lives any
longer than it would.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.record.buffers import SavedTensor
from gradaudit.record.held_values import Slot as Slot
from gradaudit.record.held_values import Value
from gradaudit.record.module_state import SavedState
from gradaudit.record.phases import Phase
from gradaudit.record.random_state import RandomState
from gradaudit.record.scalars import Attribute, Variable
from gradaudit.sites import Stack
from gradaudit.tensors import nested
from gradaudit.torch_internals.tensors import version_of

MODEL, CALL, OP, SCALE, BACKWARD = "model", "call", "op", "scale", "backward"

_NO_VALUE = Tensor()
_NOTHING: Mapping[Any, Any] = MappingProxyType({})


class ExternalTensor(Slot):
    """A tensor that the step was handed: a batch, a label, a parameter."""

    held: Tensor = _NO_VALUE
    # In place of `held`, for a large tensor in memory that the script may take away.
    borrowed: Value | None = None
    name = ""
    copied = False
    # A parameter, or a bare tensor that is trained. A replay shares its memory.
    is_weight = False
    requires_grad = False
    # It was computed with gradients, and no entry returned it.
    has_history = False
    # The number of the entry inside which it was made, if it left by an attribute or a hook.
    source: int | None = None
    node_name = ""
    version = 0
    storage = 0
    # Its strides and its offset in that storage, if it is a view.
    view: tuple[Sequence[int], int] | None = None

    @classmethod
    def of(cls, value: Tensor, **fields: Any) -> "ExternalTensor":
        external = cls()
        vars(external).update(fields, held=value)
        return external

    @property
    def value(self) -> Tensor:
        if self.borrowed is None or self.copied:
            return self.held
        return self.held if (tensor := self.borrowed.as_it_was()) is None else tensor

    @property
    def overwritten(self) -> bool:
        if self.copied or self.is_weight:
            return False
        if self.borrowed is not None:
            return self.borrowed.as_it_was() is None
        return version_of(self.held) != self.version


@dataclass(eq=False, slots=True)
class FunctionCall:
    """A call of one of the script's own functions, which several entries lie in."""

    file: str
    name: str
    arguments: dict[str, Any]


@dataclass(eq=False)
class Entry:
    """One call. Most fields keep their defaults, which cost a healthy step nothing."""

    kind: str
    # A function or module, or for a MODEL entry the back end of the wrapper that was called.
    # Outside the step, a weak reference to a module or back end.
    target: Any
    # With a slot in place of each tensor.
    args: Any = ()
    kwargs: Any = None
    inputs: Sequence[Slot] = ()
    # In the order of `nested.find(result)`. None for a tensor that had a slot already.
    outputs: Sequence[Slot | None] = ()
    written: Sequence[Slot] = ()
    stack: Stack = ()
    number: int = -1
    grad_enabled: bool = True
    # The dtype of each device type for which autocast is on.
    autocast: Mapping[str, torch.dtype] | None = None

    # For a replay of the step
    random: RandomState | None = None
    generator_state: Tensor | None = None
    # Of each module that it runs, from before the call.
    states: Sequence[SavedState] = ()
    # A back end refers to it weakly, and the script may drop it before backward.
    wrapper: nn.Module | None = None
    training: bool | None = None
    # Lightning points `forward` elsewhere for the length of one call.
    forward: Callable[..., Any] | None = None
    contains_backward: bool = False
    # It was intercepted only because the mode was on before the model's call.
    early: bool = False
    # DDP's buffer broadcast raised version counters, as it does in older releases of torch.
    sync_wrote: bool = False
    # It has returned a NaN as a Python number, which any later entry may have been given.
    read_nan: bool = False
    loss: Tensor | None = None
    inside: FunctionCall | None = None
    first_node: int = 0
    end_node: int = 0
    size: int = 0

    # For following a value back to the operation that made it
    phase: Phase | None = None
    # The storage of each tensor that it returned, with what keeps that key its own.
    storages: Sequence[tuple[int, object]] = ()
    only_moves: bool = False
    raised: bool = False

    # The audited models that ran inside, with the number of updates that each had had.
    models = _NOTHING
    # What each input held. An entry that lacks one cannot be run again by itself.
    held = _NOTHING

    @property
    def module(self) -> nn.Module | None:
        """The module that it calls, if it calls one."""
        target = self.target() if isinstance(self.target, weakref.ref) else self.target
        if self.kind == MODEL and target is not None:
            target = next(iter(target.network.roots), None)
        return target if isinstance(target, nn.Module) else None

    @property
    def longest(self) -> int:
        """How long a list among its arguments may be. A module may be handed a whole data set."""
        return nested.ANY_LENGTH if self.kind in (OP, BACKWARD) else nested.LONGEST

    def has_nan_constant(self) -> bool:
        return any(map(math.isnan, nested.find((self.args, self.kwargs), float)))

    @property
    def operands(self) -> list[Value]:
        return list(self.held.values())

    @property
    def written_operands(self) -> list[Value]:
        return [self.held[slot] for slot in self.written if slot in self.held]

    @property
    def buffers(self) -> Iterator[SavedTensor]:
        return itertools.chain.from_iterable(each.buffers() for each in self.states)

    @property
    def attributes(self) -> Iterator[Attribute]:
        return itertools.chain.from_iterable(each.attributes() for each in self.states)

    @property
    def variables(self) -> Iterator[Variable]:
        return itertools.chain.from_iterable(each.variables() for each in self.states)


def needed_for(entries: Sequence[Entry], ends: Iterable[Entry]) -> list[Entry]:
    """`ends`, the entries that they draw on, and those that write into what they draw on."""
    producer = {slot: entry for entry in entries for slot in entry.outputs if slot}
    numbered = {entry.number: entry for entry in entries}
    for entry in entries:
        for slot in entry.inputs:
            if type(slot) is ExternalTensor and slot.source in numbered:
                producer[slot] = numbered[slot.source]
    reads = [each for each in entries if each.read_nan]
    needed: set[Entry] = set()
    used: set[Slot] = set()
    pending = list(ends)
    while pending:
        while pending:
            entry = pending.pop()
            if entry not in needed:
                needed.add(entry)
                used.update(entry.inputs, filter(None, entry.outputs))
                pending += filter(None, map(producer.get, entry.inputs))
                if reads and entry.has_nan_constant():
                    pending += [each for each in reads if each.number < entry.number][-1:]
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


def is_whole(entries: Sequence[Entry]) -> bool:
    """Whether each input was handed to the step, or is the result of one of these entries."""
    produced = {slot for entry in entries for slot in entry.outputs}
    inputs = (slot for entry in entries for slot in entry.inputs)
    return all(isinstance(slot, ExternalTensor) or slot in produced for slot in inputs)
