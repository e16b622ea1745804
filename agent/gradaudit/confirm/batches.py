"""Having the script's loader deliver the job's batches first."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradaudit.capsule.start.contents import SavedBatch
from gradaudit.confirm.account import Account
from gradaudit.confirm.likeness import are_equal, is_the_same_data
from gradaudit.confirm.marks import EDITED, Mark, Marks
from gradaudit.hooks.loaders import tensors_of
from gradaudit.record.random_state import Generators
from gradaudit.tensors import nested
from gradaudit.torch_internals import loaders


class Batches:
    """It reads the same rows again, so that an edit of the data set or the collation counts.

    Where those come out differently for another reason, it delivers the saved tensors.
    """

    def __init__(self, saved: Sequence[SavedBatch], marks: Marks, account: Account) -> None:
        self._saved, self._marks, self._account = saved, marks, account
        self._counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.delivered: set[int] = set()
        # Those that came from the data set as it is now, and the tensors of those that differ.
        self.read_again: set[int] = set()
        self.changed: dict[int, list[Tensor]] = {}
        # The data set gives other samples for the same rows.
        self.has_other_data = False

    def in_place_of(self, own: Any, iterator: Any) -> Any:
        if (source := loaders.source_of(iterator)) is None:
            return own
        number = 0 if loaders.has_given_one_batch(iterator) else self._counts.get(iterator, 0)
        self._counts[iterator] = number + 1
        if number >= len(self._saved) or _length(source) != self._saved[number]["length"]:
            return own
        saved = self._saved[number]
        batch, repeatable = _read(source, saved["rows"])
        tensors, marks = tensors_of(batch), set[Mark]([~number])
        pairs = zip(saved["tensors"], tensors, strict=False)
        if len(tensors) == len(saved["tensors"]) and all(are_equal(*each) for each in pairs):
            self._account.shown.add(f"batch {number}")
            self.read_again.add(number)
        elif repeatable and not saved["stateful"] and is_the_same_data(saved["tensors"], tensors):
            self.read_again.add(number)
            self.changed[number], marks = tensors, {~number, EDITED}
        else:
            self.has_other_data |= repeatable and not saved["stateful"]
            if (batch := _filled(own if batch is None else batch, saved["tensors"])) is None:
                return own
        self.delivered.add(number)
        for each in tensors_of(batch):
            self._marks.set(each, marks)
        return batch


def _length(source: loaders.Source) -> int | None:
    if source.is_stream:
        return None
    return len(source.dataset) if hasattr(source.dataset, "__len__") else -1


def _read(source: loaders.Source, rows: list[int] | None) -> tuple[Any, bool]:
    """The batch or None, and whether it comes out the same each time."""
    if rows is None or source.is_stream:
        return None, False
    generators = Generators()
    before = generators.capture()
    try:
        batch, again = (loaders.fetch(source, rows) for _ in range(2))
    except Exception:  # The data set may work only in a worker.
        return None, False
    after = generators.capture()
    drew = not torch.equal(before.cpu, after.cpu) or repr(before[2:4]) != repr(after[2:4])
    return batch, not drew and all(map(are_equal, tensors_of(batch), tensors_of(again)))


def _filled(batch: Any, saved: Sequence[Tensor]) -> Any:
    """The script's own kind of batch with the saved tensors in it. None if they do not fit."""
    own = tensors_of(batch)
    if [(x.dtype, x.ndim) for x in own] != [(x.dtype, x.ndim) for x in saved]:
        return None
    values = {id(x): each.to(x.device, copy=True) for x, each in zip(own, saved, strict=True)}
    filled = nested.replace(batch, Tensor, lambda each, _: values.get(id(each), each))
    return filled if all(map(are_equal, saved, tensors_of(filled))) else None
