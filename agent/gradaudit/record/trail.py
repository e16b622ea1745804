"""The latest operations off the tape: before the model, after backward, in an optimizer.

The tape is replayed from its start. The trail is followed backwards, from a tensor that is not
finite to the operation that made it, so it keeps operands and needs no beginning.
"""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit import sites
from gradaudit.hooks.operations import INSPECTIONS, is_collective
from gradaudit.record.held_values import HeldValues, Value, is_plain
from gradaudit.record.tape import MODEL, OP
from gradaudit.record.trail_budget import TrailBudget
from gradaudit.sites import Stack
from gradaudit.tensors import nested
from gradaudit.torch_internals.modes import autocast_now
from gradaudit.torch_internals.tensors import (
    is_dtensor,
    layout_of,
    local_part,
    reserve_storage_key,
    storage_key,
)

BEFORE_MODEL, LOSS, AFTER_BACKWARD, OPTIMIZER = "before", "loss", "after_backward", "optimizer"

MAX_BYTES = 64 << 20
MAX_OPERATIONS = 2048
_REMEMBERED_BATCH_TENSORS = 256
# What a module's call costs to record, in operations.
_CALL_COST = 4.0


@dataclass(eq=False, slots=True)
class Stretch:
    """A part of a step, between two of: forward, backward and update."""

    name: str
    # The step that it belongs to, by model.
    steps: Mapping[str, int]
    # What it was taken for until a forward came with no update before it.
    began_as: "Stretch | None" = None
    # Some of its operations went unheard.
    cut_short: bool = False
    # The storages that it has written in place, or handed to a module.
    touched: set[int] = field(default_factory=set)
    # It has replaced a gradient, or run code that may have written anything.
    touched_more: bool = False

    def may_have_written(self, tensors: Callable[[], Iterable[Tensor]]) -> bool:
        if self.cut_short or self.touched_more:
            return True
        return bool(self.touched) and not self.touched.isdisjoint(map(storage_key, tensors()))


@dataclass(eq=False, slots=True)
class Record:
    number: int
    kind: str
    # A function, or a weak reference to a module or a back end.
    target: Any
    stretch: Stretch
    stack: Stack
    autocast: dict[str, torch.dtype]
    inputs: list[Value]
    written: list[Value]
    args: Any = ()
    kwargs: Any = None
    # The storage of each tensor that it returned, with what keeps that key its own.
    outputs: Sequence[tuple[int, object]] = ()
    raised: bool = False


class Trail:
    def __init__(self, is_audited: Callable[[Tensor], bool]) -> None:
        self._is_audited = is_audited
        self.records: deque[Record] = deque()
        self.next_number = 0
        self.stretch = Stretch("", {})
        self._beginning_cut_short = False
        # Whether operations are wanted now.
        self.on = False
        self.budget = TrailBudget()
        self._held = HeldValues(self._is_audited)
        self._delivered: dict[int, object] = {}

    def begin(self, name: str, steps: Mapping[str, int]) -> None:
        if name == LOSS and self.stretch.name == AFTER_BACKWARD:
            # No update came, so it was preparing this forward.
            self.stretch.began_as = Stretch(AFTER_BACKWARD, self.stretch.steps)
            self.stretch.name, self.stretch.steps = BEFORE_MODEL, steps
        if self.stretch.name == BEFORE_MODEL:
            self._beginning_cut_short = self.stretch.cut_short
        self.on = bool(name) and self.budget.begin(name)
        self.stretch = Stretch(name, steps, cut_short=not self.on)

    def began_unheard(self) -> bool:
        """Whether operations that prepared the step under way went unheard."""
        before_model = self.stretch.name == BEFORE_MODEL
        return self.stretch.cut_short if before_model else self._beginning_cut_short

    def clear(self) -> None:
        self.records.clear()
        self._held = HeldValues(self._is_audited)

    def note_new_gradient(self) -> None:
        self.stretch.touched_more = True

    def note_write(self, written: Sequence[Tensor]) -> int:
        """Return how many bytes it took to keep what these tensors held."""
        plain = list(filter(is_plain, written))
        if self.stretch.name == AFTER_BACKWARD:
            self.stretch.touched.update(map(storage_key, plain))
            self.stretch.touched_more |= len(plain) < len(written)
        if len(plain) < len(written):
            plain = list(filter(is_plain, map(local_part, written)))
        return sum(map(self._held.before_write, plain))

    def note_batch(self, batch: Any) -> None:
        for tensor in filter(is_plain, nested.find(batch)[:_REMEMBERED_BATCH_TENSORS]):
            self._delivered[storage_key(tensor)] = reserve_storage_key(tensor)
        while len(self._delivered) > _REMEMBERED_BATCH_TENSORS:
            del self._delivered[next(iter(self._delivered))]

    def was_delivered(self, storage: int) -> bool:
        """Whether a loader handed it over lately."""
        return storage in self._delivered

    def operation(
        self,
        function: Callable[..., Any],
        name: str,
        args: Any,
        kwargs: Any,
        written: Sequence[Tensor],
    ) -> Callable[[Any, BaseException | None], None]:
        """Return what to call after it. Most operations can wait until then to be judged."""
        record = self._record(OP, function, args, kwargs, written) if written else None
        self._spend(1, self.note_write(written) if written else 0, is_collective(function, name))

        def finish(result: Any, error: BaseException | None) -> None:
            if record is not None:
                self._add(record, (), error)
                return
            outputs = [result]
            if type(result) is not Tensor:
                outputs = list(map(local_part, nested.in_operation(result)))
            if error is not None or name in INSPECTIONS or _may_be_born(outputs, args):
                self._add(self._record(OP, function, args, kwargs), outputs, error)

        return finish

    def call(
        self, kind: str, target: Any, args: Any, kwargs: Any
    ) -> Callable[[Any, BaseException | None], None]:
        """A module, a model or compiled code, taken whole."""
        weak = kind == MODEL or isinstance(target, nn.Module)
        args, kwargs = nested.copy_containers((args, kwargs))
        record = self._record(kind, weakref.ref(target) if weak else target, args, kwargs)
        if self.stretch.name == AFTER_BACKWARD:
            self.stretch.touched.update(each.memory.key for each in record.inputs)
            self.stretch.touched_more |= not weak
        self._spend(_CALL_COST + len(record.inputs) / 4)
        return lambda result, error: self._add(record, nested.find(result), error)

    def _spend(self, operations: float, copied_bytes: int = 0, collective: bool = False) -> None:
        if not self.budget.spend(operations, copied_bytes, collective=collective):
            self.on, self.stretch.cut_short = False, True

    def _record(
        self, kind: str, target: Any, args: Any, kwargs: Any, written: Sequence[Tensor] = ()
    ) -> Record:
        number, self.next_number = self.next_number, self.next_number + 1
        # The innermost frames are the agent's, and looking at a frame is slow.
        stack = sites.current_stack(sys._getframe(4))
        record = Record(number, kind, target, self.stretch, stack, autocast_now(), [], [])

        cuts: set[object] = set()

        def hold(given: Tensor, _path: str = "") -> Value | None:
            tensor = given
            if not is_plain(given):
                tensor = _own_piece(given, cuts) if kind == OP else given
                if not is_plain(tensor):
                    record.target = None  # It cannot be run again.
                    return None
            record.inputs.append(value := self._held.hold(tensor, number))
            if written and any(each is given for each in written):
                record.written.append(value)
            return value

        longest = nested.ANY_LENGTH if kind == OP else nested.LONGEST
        record.args = nested.replace_in_arguments(tuple(args), hold, "", longest)
        record.kwargs = nested.replace_in_arguments(kwargs, hold, "", longest) if kwargs else None
        return record

    def _add(self, record: Record, outputs: Sequence[Tensor], error: BaseException | None) -> None:
        record.raised = error is not None
        record.outputs = [
            (storage_key(each), reserve_storage_key(each)) if is_plain(each) else (0, None)
            for each in outputs
        ]
        records, held = self.records, self._held
        records.append(record)
        while len(records) > MAX_OPERATIONS or (held.size > MAX_BYTES and records):
            oldest = records.popleft()
            for value in oldest.inputs:
                held.release(value, oldest.number)


def _own_piece(tensor: Tensor, cuts: set[object]) -> Tensor:
    """An operation on DTensors that are all cut alike runs on this rank's pieces too."""
    if not is_dtensor(tensor):
        return tensor
    placements = layout_of(tensor).placements
    if tensor.ndim:
        cuts.add(placements)
    summed_later = any(each.is_partial() for each in placements)
    return tensor if summed_later or len(cuts) > 1 else local_part(tensor)


def _may_be_born(outputs: list[Tensor], args: Any) -> bool:
    """A view, an integer and a tensor made of no other are never where a NaN is computed."""
    for each in outputs:
        if each.dtype.is_floating_point or each.dtype.is_complex:
            break
    else:
        return False
    if args and isinstance(args[0], Tensor):
        return storage_key(outputs[0]) != storage_key(local_part(args[0]))
    return bool(nested.in_operation(args)) or not args
