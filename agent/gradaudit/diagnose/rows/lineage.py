"""Which sample each value of a step's input stems from, where the script has prepared the batch.

The log has the operations between the loader and the model. They are run again on tensors that
hold, in place of each value, a mark for its sample.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradaudit.deadline import Deadline
from gradaudit.diagnose.rows.matching import equal_values
from gradaudit.record.entries import OP, Entry, ExternalTensor, Slot
from gradaudit.record.held_values import Value
from gradaudit.record.log import Log
from gradaudit.tensors import nested
from gradaudit.torch_internals.kernels import is_pointwise
from gradaudit.torch_internals.tensors import storage_key

# A sample's mark is positive. These are for a constant or a statistic, and for a mixture.
NOBODY, MIXED = 0, -1

_MOST_VALUES = 1 << 24
# Each value of the result stems from the same place of the first operand.
_CASTS = frozenset(
    "to type type_as float double half bfloat16 cpu cuda clone contiguous pin_memory".split()
)
# Each value of the result is one of the first operand's, which may be a list.
_MOVES = frozenset(
    "getitem cat concat concatenate stack hstack vstack column_stack index_select gather flip roll"
    " rot90 repeat repeat_interleave tile reshape flatten".split()
)
_STATISTICS = frozenset(
    "mean std var std_mean var_mean sum norm linalg_norm linalg_vector_norm amax amin max min"
    " median nanmean".split()
)
_OPERATORS = frozenset("iadd isub imul idiv itruediv rsub rdiv rtruediv rpow".split())


@dataclass(slots=True)
class Marked:
    """A storage, with one mark for each of its values."""

    tensor: Tensor
    marks: Tensor
    # Any other version shows a write that went unseen.
    version: int

    @classmethod
    def blank(cls, tensor: Tensor, version: int) -> "Marked | None":
        size = tensor.untyped_storage().nbytes() // tensor.itemsize
        if size > _MOST_VALUES:
            return None
        return cls(tensor, torch.zeros(size, dtype=torch.int32, device="cpu"), version)

    def under(self, view: Tensor) -> Tensor:
        return self.marks.as_strided(view.shape, view.stride(), view.storage_offset())


class _Lost(Exception):
    """The operation's result may stem from any sample."""


class Lineage:
    def __init__(self, log: Log | None, deadline: Deadline) -> None:
        self._records = list(log.context) if log else []
        self._deadline = deadline

    def marks_of(
        self,
        slot: ExternalTensor,
        moment: int,
        was_delivered: Callable[[int], bool],
        delivered: Callable[[int], Marked | None],
    ) -> Tensor | None:
        """`moment` is when the step took it in. The functions are asked about storages."""
        records, roots = self._behind(slot.storage, moment, was_delivered)
        # None for a storage that stems from samples, in a way that is not known.
        known = {key: delivered(key) for key in roots}
        for record in records if any(known.values()) else ():
            self._deadline.check()
            if any(each.memory.key in known for each in record.operands):
                _follow(record, known)
        if (found := known.get(slot.storage)) is None or found.version != slot.version:
            return None
        value = slot.value
        layout = (value.shape, *(slot.view or (value.stride(), 0)))
        try:
            again = found.tensor.as_strided(*layout)
        except RuntimeError:  # The slot's own layout was not this one.
            return None
        same = again.dtype == value.dtype and equal_values(value, again).all()
        return found.under(again) if same else None

    def _behind(
        self, storage: int, moment: int, was_delivered: Callable[[int], bool]
    ) -> tuple[list[Entry], set[int]]:
        """Also the delivered storages that they begin with."""
        wanted, found = {storage}, []
        for record in reversed(self._records):
            inputs = {each.memory.key for each in record.operands}
            made = {key for key, _ in record.storages} - inputs
            made = {key for key in made & wanted if not was_delivered(key)}
            written = wanted & {each.memory.key for each in record.written_operands}
            if record.number < moment and (made or written):
                found.append(record)
                wanted = ((wanted - made) | inputs) - (written if _refills(record) else set())
        return found[::-1], set(filter(was_delivered, wanted))


def _name(record: Entry) -> str:
    return getattr(record.target, "__name__", "").strip("_") if record.kind == OP else ""


def _refills(record: Entry) -> bool:
    """Whether it copies over the whole of a buffer, so that its past does not matter."""
    if _name(record) != "copy" or len({each.memory.key for each in record.operands}) != 2:
        return False
    view = record.operands[0].as_it_is()
    return view is not None and view.nbytes == record.operands[0].memory.whole_size


def _follow(record: Entry, known: dict[int, Marked | None]) -> None:
    name = _name(record)
    reduces = name in _STATISTICS and len(record.operands) == 1
    if not record.written_operands and (
        reduces or name.endswith("_like") or name.startswith("new_")
    ):
        return
    try:
        if record.written_operands:
            _follow_write(record, name, known)
        else:
            known[record.storages[0][0]] = _follow_result(record, name, known)
    except (_Lost, RuntimeError, TypeError, LookupError):
        written = [each.memory.key for each in record.written_operands]
        known |= dict.fromkeys(written or [key for key, _ in record.storages])


def _follow_write(record: Entry, name: str, known: dict[int, Marked | None]) -> None:
    target, *others = record.written_operands
    if others or (view := target.as_it_is()) is None:
        raise _Lost
    marks = _marks(target, known)
    if name == "copy":
        marks = _marks(record.operands[-1], known)
    elif name in _OPERATORS or is_pointwise(name):
        marks = _merge([_marks(each, known) for each in record.operands])
    elif name != "setitem" or isinstance(record.args[-1], Slot):  # A constant changes no owner.
        raise _Lost
    if (marked := known.get(target.memory.key) or Marked.blank(view, target.version)) is None:
        raise _Lost
    marked.under(view).copy_(marks.clone())
    marked.version += 1
    known[target.memory.key] = marked


def _follow_result(record: Entry, name: str, known: dict[int, Marked | None]) -> Marked | None:
    def with_each(arguments: Any, substitute: Callable[[Value], Tensor]) -> Any:
        return nested.replace(arguments, Slot, lambda each, _: substitute(record.held[each]))

    if name in _CASTS:
        marks = _marks(record.operands[0], known)
    elif name in _MOVES and record.args:
        moved = with_each(record.args[0], lambda each: _marks(each, known))
        args, kwargs = with_each((record.args[1:], record.kwargs), lambda x: _as_it_was(x).cpu())
        marks = record.target(moved, *args, **kwargs or {})
    elif name in _OPERATORS or is_pointwise(name):
        marks = _merge([_marks(each, known) for each in record.operands])
    else:
        raise _Lost
    args, kwargs = with_each((record.args, record.kwargs), _as_it_was)
    result = record.target(*args, **kwargs or {})
    if not isinstance(result, Tensor) or storage_key(result) in known:
        raise _Lost
    if (marked := Marked.blank(result, 0)) is not None:
        marked.under(result).copy_(marks)
    return marked


def _as_it_was(operand: Value) -> Tensor:
    if (tensor := operand.as_it_was()) is None:
        raise _Lost
    return tensor


def _marks(operand: Value, known: dict[int, Marked | None]) -> Tensor:
    if (view := operand.as_it_is()) is None:
        raise _Lost
    if operand.memory.key not in known:
        return torch.zeros((), dtype=torch.int32, device="cpu").expand(view.shape)
    marked = known[operand.memory.key]
    if marked is None or (marked.version, marked.tensor.dtype) != (operand.version, view.dtype):
        raise _Lost
    return marked.under(view)


def _merge(marks: list[Tensor]) -> Tensor:
    def both(first: Tensor, second: Tensor) -> Tensor:
        agree = (second == NOBODY) | (first == second)
        return torch.where(first == NOBODY, second, first.where(agree, MIXED))

    return functools.reduce(both, marks)
