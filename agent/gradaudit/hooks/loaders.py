"""The latest batches that loaders delivered, each with the indices that it was made from."""

import functools
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from gradaudit.hooks.events import Reaction
from gradaudit.hooks.route import ROUTE
from gradaudit.tensors import nested
from gradaudit.torch_internals import loaders
from gradaudit.torch_internals.tensors import has_history, owns_its_memory, version_of

# A tensor from a worker holds a file descriptor and shared memory, so few are kept.
_KEPT_TENSORS = 64
_KEPT_BYTES = 16 << 20
# So many more batches are known for as long as the script itself keeps them.
_FOLLOWED = 256


@dataclass(eq=False, slots=True)
class Batch:
    tensors: list[Tensor]
    versions: list[int]
    size: int
    # Indices into the data set, or for an iterable one the positions in the worker's stream.
    indices: list[Any]
    is_stream: bool
    worker: int | None
    # Torch's own collate function made it, which stacks the samples in order.
    stacked: bool
    # What any other was given, if it ran in this process.
    samples: list[Any] | None
    dataset: Callable[[], Any]
    collate: Callable[[], Any]


@dataclass(slots=True)
class _Progress:
    """Of one iterator."""

    ordered: dict[int, list[Any]] = field(default_factory=dict)
    # How many samples each worker's stream has given.
    streamed: Counter[int | None] = field(default_factory=Counter)
    worker: int | None = None
    dataset: Callable[[], Any] | None = None


class Batches:
    def __init__(self) -> None:
        self._latest: deque[Batch] = deque()
        self._older: deque[tuple[Batch, list[weakref.ref[Tensor]]]] = deque(maxlen=_FOLLOWED)
        self._tensors = self._bytes = 0
        # By the id of each data set: the numbers that it kept at its first batch.
        self._first_numbers: dict[int, tuple[weakref.ref[Any], list[Any]]] = {}
        self._progress: weakref.WeakKeyDictionary[Any, _Progress] = weakref.WeakKeyDictionary()
        # A script may prefetch in a thread. Nobody waits for it: a forked child could for ever.
        self._lock = threading.Lock()

    def latest(self) -> list[Batch]:
        """Copies, which a thread that prefetches leaves alone."""
        copies = map(replace, self._latest.copy())
        return [each for each in copies if each.tensors]

    def kept_by_the_script(self) -> list[Batch]:
        found = ((batch, [each() for each in weak]) for batch, weak in self._older.copy())
        alive = ((batch, [each for each in own if each is not None]) for batch, own in found)
        return [replace(b, tensors=own) for b, own in alive if len(own) == len(b.versions)]

    def has_changed(self, dataset: Any) -> bool:
        """Whether a number that it keeps, such as its epoch, is another than at its first batch."""
        known = self._first_numbers.get(id(dataset))
        return known is not None and known[1] != _numbers_of(dataset)

    def _follow(self, dataset: Any, stacked: bool) -> Callable[[], Any]:
        """Return what gives it later. Of a list that torch collates, only the length is needed."""
        if type(dataset) in (list, tuple):
            held = range(len(dataset)) if stacked else dataset
            return lambda: held
        table, key = self._first_numbers, id(dataset)
        if key not in table and hasattr(type(dataset), "__weakref__"):
            table[key] = weakref.ref(dataset, lambda _: table.pop(key, None)), _numbers_of(dataset)
        return table[key][0] if key in table else _nothing if stacked else _weakly(dataset)

    def clear(self) -> None:
        self._trim(0, 0)
        self._older.clear()

    def _progress_of(self, iterator: Any) -> _Progress:
        return self._progress.get(iterator) or self._progress.setdefault(iterator, _Progress())

    def ordering(self, args: Any, kwargs: Any) -> Reaction:
        if not loaders.is_followed(iterator := args[0]):
            return None

        def finish(indices: Any, error: BaseException | None) -> None:
            ordered = self._progress_of(iterator).ordered
            number = loaders.batch_being_ordered(iterator)
            if number == 0 or loaders.batch_just_fetched(iterator) is None:
                ordered.clear()
            if not loaders.makes_batches(iterator) and type(indices) is not list:
                ordered[number] = [indices]
            elif type(indices) in (list, tuple, range):
                ordered[number] = list(indices)
            elif hasattr(indices, "tolist") and getattr(indices, "ndim", 0) == 1:
                ordered[number] = indices.tolist()

        return finish

    def worker_delivered(self, args: Any, kwargs: Any) -> None:
        self._progress_of(args[0]).worker = args[2] if len(args) > 2 else None

    def fetching(self, args: Any, kwargs: Any) -> Reaction:
        iterator, samples = args[0], list[Any]()
        if (source := loaders.source_of(iterator)) is None or ROUTE.receiver.replaying:
            return None
        self._trim(_KEPT_TENSORS, _KEPT_BYTES)
        stacked = source.collate is default_collate and source.makes_batches
        if watched := source.makes_batches and not (stacked or source.workers):
            loaders.set_collate(iterator, functools.partial(_collate, source.collate, samples))

        def finish(batch: Any, error: BaseException | None) -> None:
            if watched:
                loaders.set_collate(iterator, source.collate)
            progress, number = self._progress_of(iterator), loaders.batch_just_fetched(iterator)
            indices = None if number is None else progress.ordered.pop(number, None)
            if error is not None or indices is None:
                return
            tensors = tensors_of(batch)
            progress.dataset = progress.dataset or self._follow(source.dataset, stacked)
            if source.is_stream:
                if loaders.is_first_batch(iterator):
                    progress.streamed.clear()
                start = progress.streamed[progress.worker]
                progress.streamed[progress.worker] += len(indices)
                count = len(samples) if watched else len(indices)
                count = len(tensors[0]) if stacked and tensors else count
                indices = list(range(start, start + count))
            if tensors and (progress.worker is not None or not source.is_stream * source.workers):
                self._add(
                    Batch(
                        tensors,
                        list(map(version_of, tensors)),
                        sum(each.nbytes for each in tensors),
                        indices,
                        source.is_stream,
                        progress.worker,
                        stacked,
                        samples if watched else None,
                        progress.dataset,
                        _nothing if stacked else _weakly(source.collate),
                    )
                )

        return finish

    def _add(self, batch: Batch) -> None:
        """One in memory that NumPy or a buffer owns is known only while the script keeps it."""
        if not all(each.is_shared() or owns_its_memory(each) for each in batch.tensors):
            self._older.append((batch, list(map(weakref.ref, batch.tensors))))
            batch.tensors, batch.samples = [], None
        elif self._lock.acquire(blocking=False):
            self._latest.append(batch)
            self._tensors += len(batch.tensors)
            self._bytes += batch.size
            self._lock.release()

    def _trim(self, tensors: int, size: int) -> None:
        if self._lock.acquire(blocking=False):
            while self._tensors > tensors or self._bytes > size:
                oldest = self._latest.popleft()
                self._tensors -= len(oldest.tensors)
                self._bytes -= oldest.size
                weak = list(map(weakref.ref, oldest.tensors))
                oldest.tensors, oldest.samples = [], None
                if weak[0]() is not None:
                    self._older.append((oldest, weak))
            self._lock.release()


def _collate(collate: Callable[[Any], Any], seen: list[Any], samples: Any) -> Any:
    if type(samples) is list:
        seen += samples
    return collate(samples)


def tensors_of(batch: Any) -> list[Tensor]:
    return [each for each in nested.find(batch) if _is_plain(each)]


def _is_plain(tensor: Tensor) -> bool:
    dense = type(tensor) is Tensor and tensor.layout is torch.strided
    return dense and not tensor.is_nested and tensor.ndim > 0 and not has_history(tensor)


def _numbers_of(dataset: Any, depth: int = 4) -> list[Any]:
    """With those of the data set that it wraps, as a `Subset` does."""
    table = getattr(dataset, "__dict__", {}) if depth else {}
    own = [repr(each) for each in table.values() if type(each) in (int, float, bool)]
    return own + _numbers_of(table["dataset"], depth - 1) if "dataset" in table else own


def _weakly(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:  # A list.
        return lambda: value


def _nothing() -> None:
    return None


BATCHES = Batches()
