"""A few ordinary steps of the run, to compare a spike with."""

import statistics
from collections import deque
from collections.abc import Hashable, Sequence

from torch import Tensor

from gradaudit.origins.trials import batch_of
from gradaudit.watch.tape import COPIED_BYTES, Entry

_CODE_PATHS = 4
_SIZES = 9


def code_path(entries: Sequence[Entry]) -> Hashable:
    """Equal for two backwards that the same lines led to. It holds no module alive."""
    return tuple((each.kind, each.stack[:1], len(each.inputs), _stage(each)) for each in entries)


def _stage(entry: Entry) -> int:
    """One line of the script's runs all the stages of a pipeline."""
    in_pipeline = any(each.backend.receives_activations for each in entry.models)
    return id(entry.module) if in_pipeline else 0


class OrdinarySteps:
    def __init__(self) -> None:
        # The latest batch on each path, or None if it was too large to keep.
        self._batches: dict[Hashable, list[Tensor] | None] = {}
        self._sizes: deque[int] = deque(maxlen=_SIZES)

    def note(self, entries: Sequence[Entry]) -> None:
        slots, path = batch_of(entries), code_path(entries)
        self._sizes.append(_size(entries))
        self._batches.pop(path, None)
        if len(self._batches) >= _CODE_PATHS:
            del self._batches[next(iter(self._batches))]
        if sum(each.size for each in entries) > COPIED_BYTES // _CODE_PATHS:
            self._batches = dict.fromkeys(self._batches)
        own = all(each.copied for each in slots)
        self._batches[path] = [each.value for each in slots] if own else None

    def knows(self, entries: Sequence[Entry]) -> bool:
        return code_path(entries) in self._batches

    def batch_for(self, entries: Sequence[Entry]) -> list[Tensor] | None:
        return self._batches.get(code_path(entries))

    def size_factor(self, entries: Sequence[Entry]) -> float:
        """What a batch's size alone can do to a norm: a sum grows with it, and a mean's noise
        grows as it shrinks."""
        size, usual = _size(entries), statistics.median(self._sizes or [0])
        return max(size / usual, usual / size) if size and usual else 1.0


def _size(entries: Sequence[Entry]) -> int:
    return max((each.value.numel() for each in batch_of(entries)), default=0)
