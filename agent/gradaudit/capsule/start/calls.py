"""The calls that the loop made in a step, and the tensors and batches that they started from."""

import collections
import contextlib
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradaudit import sites
from gradaudit.capsule.start import arguments
from gradaudit.capsule.start.arguments import WHOLE, Operand
from gradaudit.capsule.start.code import call_key, checksum, line_checksum
from gradaudit.capsule.start.contents import Call, Input, SavedBatch
from gradaudit.capsule.start.first_step import FirstStep, SeenCall, site_of
from gradaudit.diagnose.rows.matching import corners, equal_values
from gradaudit.hooks.loaders import BATCHES, Batch
from gradaudit.hooks.operations import facts_of
from gradaudit.record.entries import BACKWARD, OP, SCALE, Entry
from gradaudit.record.held_values import is_plain
from gradaudit.record.random_state import RandomState
from gradaudit.run_dir.masking import mask_setting
from gradaudit.torch_internals.tensors import storage_key, version_of


class _Derivation(NamedTuple):
    sources: frozenset[int] = frozenset()
    through: frozenset[str] = frozenset()


class Calls:
    """Describes the `step`, with those of the `others` that prepared its inputs.

    An operation prepares an input only if the script would make it again in its first step. The
    result of any other, such as a random draw, is an input itself.
    """

    def __init__(
        self,
        step: Sequence[Entry],
        others: Sequence[Entry],
        first: FirstStep | None,
        weights: set[int],
        batches: Sequence[Batch] = (),
    ) -> None:
        """`weights` are the storages of the models' tensors and gradients, which are no inputs.

        `batches` are the step's even if none of these calls has used them.
        """
        self.calls: dict[Entry, Call] = {}
        self.inputs: list[Input] = []
        self._first, self._weights = first, weights
        self._step = {each for each in step if each.kind not in (BACKWARD, SCALE)}
        entries = sorted({*self._step, *others}, key=operator.attrgetter("number"))
        self._seen = self._in_the_first_step(entries)
        self._operands = {each: arguments.operands(each) for each in entries}
        self._deliveries = [*BATCHES.kept_by_the_script(), *BATCHES.latest()]
        self._deliveries = [*batches, *filter(_can_be_delivered, self._deliveries)]
        self._batches = list(batches)
        # By storage. None for what the step itself has made.
        self._made: dict[int, _Derivation | None] = {}
        self._taken: dict[tuple[int, ...], int] = {}
        self._unexplained: list[Input] = []
        needed = self._needed(entries)
        sites_needed = set(map(site_of, needed))
        for entry in entries:
            # One that does not matter keeps the place of a call that looks the same.
            if site_of(entry) in sites_needed:
                self.calls[entry] = self._call(entry, entry in needed)
        self._find_copies_of_batches()

    @property
    def batches(self) -> list[SavedBatch]:
        return list(map(_saved, self._batches))

    def _in_the_first_step(self, entries: Sequence[Entry]) -> dict[Entry, SeenCall | None]:
        seen, repeats, first = {}, collections.Counter[object](), self._first
        for entry in entries:
            seen[entry] = first.call_like(entry, repeats[site_of(entry)]) if first else None
            repeats[site_of(entry)] += 1
        return seen

    def _is_steady(self, entry: Entry) -> bool:
        facts = facts_of(entry.target) if entry.kind == OP else None
        usual = self._first is None or self._seen[entry] is not None
        return usual and facts is not None and not (facts.random or facts.collective)

    def _needed(self, entries: Sequence[Entry]) -> set[Entry]:
        needed, wanted = set(), set[int]()
        for entry in reversed(entries):
            filled = _filled_by(entry)
            steady = not wanted.isdisjoint(filled) and self._is_steady(entry)
            wanted -= filled
            if steady or entry in self._step:
                needed.add(entry)
                wanted.update(each.storage for each in self._operands[entry].values())
        return needed

    def _call(self, entry: Entry, needed: bool) -> Call:
        name, seen, in_step = arguments.name_of(entry), self._seen[entry], entry in self._step
        key, line = call_key(name, entry.grad_enabled, entry.stack), next(iter(entry.stack), None)
        inputs, sources, through = {}, set[int](), {key}
        for path, operand in self._operands[entry].items() if needed else ():
            made = self._made.get(operand.storage, _Derivation())
            if made is None or operand.storage in self._weights:
                continue
            if (number := self._taken.get(operand.stamp)) is not None:
                if self.inputs[number]["required"] or not in_step:
                    sources.add(number)
                    continue
                made = _Derivation(frozenset([number]))
            made = made if made.sources else self._in_a_batch(operand.storage) or made
            if in_step or not made.sources:
                place = f"{path} of {name} at {sites.short(line)}"
                inputs[path] = self._add(operand, place, made, seen and seen.tensors.get(path))
                self.inputs[-1]["required"] = in_step
            sources.update(made.sources or [inputs[path]])
            through.update(made.through)
        drawn = entry.kind == OP and not self._is_steady(entry)
        for storage in _filled_by(entry):
            if not needed or drawn:
                self._made.pop(storage, None)
            else:
                derivation = _Derivation(frozenset(sources), frozenset(through))
                self._made[storage] = None if in_step else derivation
        values = arguments.plain_values(entry.args, entry.kwargs)
        before = seen.values if seen and needed else {}
        varying = {
            p: (x, before[p]) for p, x in values.items() if repr(before.get(p, x)) != repr(x)
        }
        return Call(
            name=name,
            key=key,
            line=line_checksum(line.file, line.number) if line else 0,
            place=sites.short(line),
            in_step=in_step,
            rare=in_step and self._first is not None and seen is None,
            inputs=inputs,
            varying={path: tuple(mask_setting(path, x) for x in y) for path, y in varying.items()},
            others=others_checksum(values, varying),
            random=_plain_random(entry.random) if entry.random and needed else None,
            generator=entry.generator_state,
            state=None,
        )

    def _add(self, operand: Operand, name: str, made: _Derivation, seen: Any) -> int:
        value = operand.value if operand.value is not None and is_plain(operand.value) else None
        persistent = bool(seen and seen.reservation and seen.stamp == operand.stamp)
        constant = persistent
        if seen and seen.copy is not None and value is not None:
            constant = seen.copy.shape == value.shape and bool(equal_values(seen.copy, value).all())
        self._taken[operand.stamp] = len(self.inputs)
        self.inputs.append(
            Input(
                value=None if value is None else value.detach(),
                name=name.replace(f"of {WHOLE} at", "of the call at"),
                constant=None if self._first is None else constant,
                persistent=persistent and constant,
                required=False,
                sources=sorted(made.sources),
                through=sorted(made.through),
            )
        )
        if not made.sources and value is not None and value.ndim:
            self._unexplained.append(self.inputs[-1])
        return len(self.inputs) - 1

    def _in_a_batch(self, storage: int) -> _Derivation | None:
        holding = (b for b in self._deliveries if storage in map(storage_key, b.tensors))
        return next((_Derivation(frozenset([self._source(each)])) for each in holding), None)

    def _source(self, batch: Batch) -> int:
        if batch not in self._batches:
            self._batches.append(batch)
        return ~self._batches.index(batch)

    def _find_copies_of_batches(self) -> None:
        """A copy on a device is known by its values. A mask of ones may be any batch's."""
        found = [(each, self._batches_with(each["value"])) for each in self._unexplained]
        for saved, batches in sorted(found, key=lambda each: len(each[1]) > 1):
            if len(batches) > 1:
                batches = [each for each in batches if each in self._batches]
            saved["sources"] = [self._source(each) for each in batches[:1]]

    def _batches_with(self, value: Tensor | None) -> list[Batch]:
        assert value is not None
        rows, value = len(value), value.cpu()

        def has_it(batch: Batch) -> bool:
            parts = (x for each in batch.tensors if len(each) == rows for x in corners(each, value))
            return any(equal_values(value, each).all() for each in parts)

        return list(filter(has_it, self._deliveries))


def latest_batches() -> list[Batch]:
    """Those still at hand from the data set that was read last, the oldest first."""
    batches = list(filter(_can_be_delivered, BATCHES.latest()))
    return [each for each in batches if each.dataset is batches[-1].dataset]


def others_checksum(values: dict[str, Any], varying: dict[str, Any]) -> int:
    """Of the numbers alone, since text may name a device."""
    return checksum([x for p, x in values.items() if p not in varying and type(x) is not str])


def _filled_by(entry: Entry) -> set[int]:
    written = {each.memory.key for each in entry.written_operands}
    read = {each.memory.key for each in entry.operands}
    return written | ({key for key, _ in entry.storages if key} - read)


def _can_be_delivered(batch: Batch) -> bool:
    """Not if the loop has overwritten it, or has dropped the data set that tells its loader."""
    known = batch.is_stream or batch.dataset() is not None
    return known and list(map(version_of, batch.tensors)) == batch.versions


def _saved(batch: Batch) -> SavedBatch:
    dataset = batch.dataset()
    length, rows = len(dataset) if hasattr(dataset, "__len__") else -1, None
    with contextlib.suppress(TypeError):  # It may have keys of its own.
        rows = list(map(operator.index, batch.indices))
    return SavedBatch(
        tensors=batch.tensors,
        rows=None if batch.is_stream else rows,
        length=None if batch.is_stream else length,
        stateful=BATCHES.has_changed(dataset),
    )


def _plain_random(state: RandomState) -> dict[str, Any]:
    state = state.decoded()
    numpy = state.numpy if state.numpy and state.numpy["bit_generator"] == "MT19937" else None
    version, words, gauss = state.python
    return {
        "cpu": state.cpu,
        "device": state.device,
        "more_devices": list(state.more_devices),
        "python": (version, torch.tensor(words, device="cpu"), gauss),
        "numpy": numpy
        and (torch.tensor(numpy["state"]["key"].tolist(), device="cpu"), numpy["state"]["pos"]),
    }
