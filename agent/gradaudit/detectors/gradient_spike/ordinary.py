"""A few ordinary steps of the run, to compare a spike with."""

import statistics
from collections import deque
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from gradaudit.diagnose.origins.trials import batch_of
from gradaudit.diagnose.rows.matching import IGNORED
from gradaudit.record.entries import OP, Entry
from gradaudit.record.held_values import is_plain
from gradaudit.record.slots import COPIED_BYTES

_CODE_PATHS = 4
_SIZES = 9
_OTHER_SETTING = 3.0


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
        self._constants: dict[Hashable, list[float]] = {}
        self._sizes: deque[int] = deque(maxlen=_SIZES)
        self._calls: deque[int] = deque(maxlen=_SIZES)

    def note(self, entries: Sequence[Entry]) -> None:
        slots, path = batch_of(entries), code_path(entries)
        self._sizes.append(_size(entries))
        self._calls.append(len(entries))
        self._batches.pop(path, None)
        if len(self._batches) >= _CODE_PATHS:
            del self._batches[next(iter(self._batches))]
        if sum(each.size for each in entries) > COPIED_BYTES // _CODE_PATHS:
            self._batches = dict.fromkeys(self._batches)
        own = all(each.copied for each in slots)
        self._batches[path] = [each.value for each in slots] if own else None
        self._constants = {
            key: each for key, each in self._constants.items() if key in self._batches
        }
        self._constants[path] = _constants(entries)

    def knows(self, entries: Sequence[Entry]) -> bool:
        return code_path(entries) in self._batches

    def has_other_settings(self, entries: Sequence[Entry]) -> bool:
        """Whether a number in these lines, such as a task's weight, is far from what it was."""
        pairs = zip(_constants(entries), self._constants.get(code_path(entries), ()), strict=False)
        return any(max(pair) > _OTHER_SETTING * min(pair) for pair in pairs)

    def batch_for(self, entries: Sequence[Entry]) -> list[Tensor] | None:
        return self._batches.get(code_path(entries))

    def size_factor(self, backwards: Sequence[Sequence[Entry]]) -> float:
        """What the size of a step's batches alone can do to a norm: a sum grows with it, and a
        mean's noise grows as it shrinks."""
        return statistics.fmean([*map(self._size_factor, backwards)] or [1.0])

    def _size_factor(self, entries: Sequence[Entry]) -> float:
        size, usual = _size(entries), statistics.median(self._sizes or [0])
        whole = max(size / usual, usual / size) if size and usual else 1.0
        # A loop over a sequence or an episode makes a call for each of its parts.
        calls = len(entries) / statistics.median(self._calls or [len(entries) or 1])
        now = [each.value for each in batch_of(entries) if is_plain(each.value)]
        longest = max((length for each in now if each.ndim > 1 for length in each.shape), default=0)
        pairs = zip(batch_of(entries), self.batch_for(entries) or (), strict=False)
        return max([whole, calls, *(_filled_factor(s.value, other, longest) for s, other in pairs)])


def _constants(entries: Sequence[Entry]) -> list[float]:
    arguments = (each for entry in entries if entry.kind == OP for each in entry.args)
    return [abs(each) for each in arguments if type(each) in (int, float)]


def _filled_factor(now: Tensor, usual: Tensor, longest: int) -> float:
    """The same for the part that is no padding, where every batch is padded to one length."""
    plain = is_plain(now) and is_plain(usual) and now.dtype == usual.dtype
    if not (plain and now.numel() and usual.numel() and usual.ndim) or usual.is_complex():
        return 1.0
    if usual.ndim == 1:
        lengths = usual.dtype == torch.int64 and usual.min() > 0 and now.max() <= longest
        return int(now.sum()) / int(usual.sum()) if lengths else 1.0
    if usual.dtype == torch.int64 and min(now.min(), usual.min()) == IGNORED:
        labels = sorted(int((each != IGNORED).sum()) for each in (now, usual))
        return labels[1] / max(1, labels[0])
    padding = (usual if usual.dtype == torch.int64 else usual.float()).median()
    filled = int((usual != padding).sum())
    return int((now != padding).sum()) / filled if 0 < filled < usual.numel() / 2 else 1.0


def _size(entries: Sequence[Entry]) -> int:
    return max((each.value.numel() for each in batch_of(entries)), default=0)
