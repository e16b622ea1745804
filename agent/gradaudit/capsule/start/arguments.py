"""The tensors and plain values among a call's arguments, by their paths."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradaudit.hooks.operations import facts_of
from gradaudit.record.entries import OP, Entry, ExternalTensor, Slot
from gradaudit.record.log import Log
from gradaudit.record.phases import BEFORE_MODEL
from gradaudit.tensors import nested
from gradaudit.torch_internals.tensors import base_of

# The name of every call that is no single operation, whichever wrapper or class it goes to.
WHOLE = "call"

_PLAIN = (bool, int, float, str)


class Operand(NamedTuple):
    # None if it has been overwritten or freed.
    value: Tensor | None
    storage: int
    # Equal for the same view of the same memory, for as long as nothing writes that.
    stamp: tuple[int, ...]
    # The script's own tensor, if it still has it.
    live: Tensor | None


def name_of(entry: Entry) -> str:
    return facts.name if entry.kind == OP and (facts := facts_of(entry.target)) else WHOLE


def replace(args: Any, kwargs: Any, kind: Any, substitute: Callable[[Any, str], Any]) -> Any:
    """Return the arguments with `substitute(each, its path)` for each instance of `kind`."""
    pairs = ((tuple(args), "args"), (kwargs or {}, "kwargs"))
    return [nested.replace(value, kind, substitute, path) for value, path in pairs]


def by_path(args: Any, kwargs: Any, kind: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    replace(args, kwargs, kind, lambda each, path: found.setdefault(path, each))
    return found


def plain_values(args: Any, kwargs: Any) -> dict[str, Any]:
    found = by_path(args, kwargs, (Slot, Tensor, *_PLAIN))
    values = {path: each for path, each in found.items() if isinstance(each, _PLAIN)}
    # NumPy's floats derive from Python's.
    return {p: next(k(x) for k in _PLAIN if isinstance(x, k)) for p, x in values.items()}


def with_plain_values(args: Any, kwargs: Any, values: dict[str, Any]) -> Any:
    return replace(args, kwargs, (Tensor, *_PLAIN), lambda each, path: values.get(path, each))


def operands(entry: Entry) -> dict[str, Operand]:
    """Those that are neither weights nor computed with gradients."""
    found = {}
    for path, slot in by_path(entry.args, entry.kwargs, Slot).items():
        if isinstance(slot, ExternalTensor):
            if not (slot.is_weight or slot.has_history):
                value, live = slot.value, slot.tensor() if slot.tensor else None
                stamp = (slot.storage, slot.view[1] if slot.view else 0, slot.version, *value.shape)
                found[path] = Operand(
                    None if slot.overwritten else value, slot.storage, stamp, live
                )
        elif (held := entry.held.get(slot)) is slot and not held.computed:
            key, live = held.memory.key, held.as_it_is()
            offset = live.storage_offset() if live is not None and base_of(live) is not None else 0
            stamp = (key, int(offset), held.version, *(() if live is None else live.shape))
            found[path] = Operand(held.as_it_was(), key, stamp, live)
    return found


def preparation(log: Log, step: Sequence[Entry], model: str, number: int) -> list[Entry]:
    """The context's entries up to the step's end, from the phase before its first call on.

    `number` is that of the step, for the model with this key.
    """
    if not step:
        return []
    start = step[0].number
    phase = next((x.phase for x in reversed(log.context) if x.number < start), None)
    if phase and phase.name == BEFORE_MODEL and log.steps_in(phase).get(model, number) == number:
        start = next(each.number for each in log.context if each.phase is phase)
    return [each for each in log.context if start <= each.number < step[-1].number]
