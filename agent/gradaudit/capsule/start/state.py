"""The weights, buffers and numbers of modules, as a step found them."""

import collections
import sys
from collections.abc import Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit import sites
from gradaudit.capsule.start.contents import Digest, SavedWeight, State
from gradaudit.capsule.start.pieces import Held, Piece, named_modules, tensors_of
from gradaudit.deadline import Deadline
from gradaudit.model.backend import Backend
from gradaudit.record.entries import Entry
from gradaudit.record.variables import Variable, find_variables, names_used
from gradaudit.tensors.checksums import bit_sum, checksum, in_memory_order
from gradaudit.torch_internals.tensors import has_history

NUMBERS = (bool, int, float)

_SAMPLED = 64
_SUMMED_BYTES = 4 << 20
# Tensors that training has left alone are stored if all are within the first size, or each is
# within the second. The rest are the script's to load, and are known by their digests.
_ALL_CONSTANTS, _ONE_CONSTANT = 1 << 20, 1 << 10

# By the id of a module, or 0 for a variable, and a name: a number, or a few values of a tensor.
Stamps = dict[tuple[int, str], Any]


def stamps(backend: Backend | None, roots: Sequence[nn.Module], entries: Iterable[Entry]) -> Stamps:
    """Enough to tell later what has changed. It waits for no device."""
    view = _AtTheStart(backend, roots, entries)
    found: Stamps = {(id(module), name): each for (module, name), each in view.numbers.items()}
    found |= {(0, name): each for name, each in view.variables.items()}
    for name, held in view.tensors.items():
        if not _is_trained(held):
            found[id(held.module), held.attribute] = _stamp(view.piece(name).values)
    return found


def describe(
    backend: Backend | None,
    roots: Sequence[nn.Module],
    entries: Iterable[Entry],
    first: Stamps | None,
    weights: Mapping[int, Tensor],
    deadline: Deadline,
) -> State:
    """`first` is None in the first step. `weights` takes the place of parameters, by their ids.

    A trained weight has a value only if this rank has all of it.
    """
    view, tensors = _AtTheStart(backend, roots, entries, weights), {}
    pieces = {name: view.piece(name) for name in view.tensors}

    def is_constant(held: Held, piece: Piece) -> bool | None:
        if first is None or _is_trained(held):
            return None if first is None else False
        then, now = first.get((id(held.module), held.attribute)), _stamp(piece.values)
        return isinstance(then, Tensor) and torch.equal(then.cpu(), now.cpu())

    constant = {name: is_constant(view.tensors[name], each) for name, each in pieces.items()}
    own = {n for n, x in view.tensors.items() if constant[n] is not False and not _is_trained(x)}
    all_fit = sum(pieces[name].whole_bytes for name in own) <= _ALL_CONSTANTS
    for name, piece in pieces.items():
        stored = name not in own or (
            piece.is_whole and (all_fit or piece.whole_bytes <= _ONE_CONSTANT)
        )
        tensors[name] = SavedWeight(
            shape=piece.shape,
            trained=_is_trained(view.tensors[name]),
            is_parameter=isinstance(view.tensors[name].tensor, nn.Parameter),
            constant=constant[name],
            value=piece.values.reshape(piece.shape) if stored and piece.is_whole else None,
            digest=None if stored else digest_of(piece, summed=deadline.left > 0),
        )

    def differs(key: tuple[int, str], value: object) -> bool:
        return first is not None and repr(first.get(key)) != repr(value)

    return State(
        tensors=tensors,
        numbers={
            view.modules[module] + name: (each, differs((id(module), name), each))
            for (module, name), each in view.numbers.items()
        },
        variables={name: each for name, each in view.variables.items() if differs((0, name), each)},
    )


def digest_of(piece: Piece, *, summed: bool = True) -> Digest:
    values = piece.values
    places = _sampled(values.numel() if piece.start is not None else 0)
    return Digest(
        dtype=str(values.dtype),
        offsets=piece.offsets,
        sizes=list(values.shape),
        total=int(bit_sum(in_memory_order(values))) if summed else None,
        places=places + (piece.start or 0),
        values=values.take(places.to(values.device)),
    )


def variables_of(modules: Iterable[nn.Module]) -> dict[str, Variable]:
    """The numbers outside modules that their code uses, by names that another process finds too."""
    modules = list(modules)
    found = find_variables(modules)
    kinds = dict.fromkeys(base for module in modules for base in type(module).__mro__)
    for kind in filter(sites.is_users_class, kinds):
        for method in (each for each in vars(kind).values() if isinstance(each, FunctionType)):
            table = vars(sys.modules.get(method.__module__, sys))
            read = sorted(names_used(method.__code__, "LOAD_GLOBAL"))
            found += [Variable(table, name) for name in read]
    distinct = {(id(each.owner), each.name): each for each in found}
    named, counts = {}, collections.Counter[str]()
    for each in (each for each in distinct.values() if type(each.read()) in NUMBERS):
        counts[name := str(each.name)] += 1
        named[name + "'" * (counts[name] - 1)] = each
    return named


class _AtTheStart:
    """Of some modules: what the step's first call of each found, or else what they hold now."""

    def __init__(
        self,
        backend: Backend | None,
        roots: Sequence[nn.Module],
        entries: Iterable[Entry],
        weights: Mapping[int, Tensor] | None = None,
    ) -> None:
        self.modules = named_modules(roots)
        self._weights = weights or {}
        self._earlier: dict[tuple[Any, str], Any] = {}
        earlier_variables: dict[tuple[int, Any], Any] = {}
        for entry in reversed(list(entries)):
            for each in (*entry.buffers, *entry.attributes):
                self._earlier[each.module, each.name] = each.value  # type: ignore[attr-defined]
            earlier_variables |= {(id(x.owner), x.name): x.value for x in entry.variables}
        tensors = tensors_of(self.modules, backend).items()
        # A result that a module keeps for the loss, such as an auxiliary one, is no state.
        self.tensors = {name: each for name, each in tensors if not has_history(each.tensor)}
        now = {(m, n): x for m in self.modules for n, x in vars(m).items() if n != "training"}
        self.numbers = {
            place: each
            for place, each in (now | self._earlier).items()
            if type(each) in NUMBERS and place[0] in self.modules
        }
        self.variables = {
            name: earlier_variables.get((id(each.owner), each.name), each.read())
            for name, each in variables_of(self.modules).items()
        }

    def piece(self, name: str) -> Piece:
        held = self.tensors[name]
        earlier = self._weights.get(id(held.tensor), self._earlier.get(held[:2]))
        return Piece.whole(earlier.detach()) if isinstance(earlier, Tensor) else held.piece


def _is_trained(held: Held) -> bool:
    return held.tensor.requires_grad


def _sampled(count: int) -> Tensor:
    return torch.arange(0, count, count // _SAMPLED + 1, device="cpu")


def _stamp(values: Tensor) -> Tensor:
    if values.nbytes <= _SUMMED_BYTES:
        return checksum(values)
    return checksum(in_memory_order(values)[:: values.numel() // 1024 + 1].contiguous())
