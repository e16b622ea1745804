"""What each model's first step was like. A fault's step is compared with it."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradaudit.capsule.start import arguments
from gradaudit.capsule.start.arguments import Operand
from gradaudit.record.entries import Entry
from gradaudit.record.held_values import is_plain
from gradaudit.torch_internals.tensors import reserve_storage_key

_COPIED_VALUES = 256
_MAX_CALLS = 2048


class SeenTensor(NamedTuple):
    stamp: tuple[int, ...]
    # Keeps the stamp from being another tensor's. None if the script had dropped it already.
    reservation: object
    copy: Tensor | None


class SeenCall(NamedTuple):
    values: dict[str, Any]
    tensors: dict[str, SeenTensor]


@dataclasses.dataclass(slots=True)
class FirstStep:
    step: int
    global_step: int | None
    calls: dict[object, list[SeenCall]] = dataclasses.field(default_factory=dict)
    state: dict[tuple[int, str], Any] = dataclasses.field(default_factory=dict)
    # The number of the latest entry in `calls`.
    latest: int = -1
    backwards: int = 0
    # How many its loader had delivered by the update. A loop may fetch ahead.
    batches: int = 0
    rates: Sequence[object] = ()

    def note_calls(self, entries: Iterable[Entry]) -> None:
        new = {each.number: each for each in entries if each.number > self.latest}
        for self.latest, entry in sorted(new.items())[-_MAX_CALLS:]:
            tensors = {path: _seen(each) for path, each in arguments.operands(entry).items()}
            seen = SeenCall(arguments.plain_values(entry.args, entry.kwargs), tensors)
            self.calls.setdefault(site_of(entry), []).append(seen)

    def call_like(self, entry: Entry, repeats: int) -> SeenCall | None:
        """`repeats` is how many calls of the same site came before it in its step."""
        seen = self.calls.get(site_of(entry))
        return seen[min(repeats, len(seen) - 1)] if seen else None


def site_of(entry: Entry) -> object:
    return arguments.name_of(entry), entry.grad_enabled, entry.stack[:1]


def _seen(operand: Operand) -> SeenTensor:
    value, tensor = operand.value, operand.live
    small = value is not None and is_plain(value) and value.numel() <= _COPIED_VALUES
    reservation = reserve_storage_key(tensor) if tensor is not None and is_plain(tensor) else None
    copy = value.detach().clone() if small and value is not None else None
    return SeenTensor(operand.stamp, reservation, copy)


def other_modules(entries: Iterable[Entry], audited: Iterable[nn.Module]) -> dict[Entry, nn.Module]:
    """The modules that no audited model has, such as a loss, by the first call of each."""
    known, found = set(audited), {}
    for entry in entries:
        if (module := entry.module) is not None and known.isdisjoint(module.modules()):
            known.add(module)
            found[entry] = module
    return found
