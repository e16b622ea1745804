"""Which indices of its data set a DataLoader's iterator has put into a batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, _utils, dataloader

_FULL_NAME = "torch.utils.data.dataloader"
ITERATOR = dataloader._BaseDataLoaderIter


class Source(NamedTuple):
    dataset: Any
    collate: Callable[..., Any]
    is_stream: bool
    workers: int
    makes_batches: bool


def is_followed(iterator: Any) -> bool:
    """False for another library's iterator."""
    return type(iterator).__module__ == _FULL_NAME


def makes_batches(iterator: Any) -> bool:
    """False with `batch_size=None`, where the data set makes whole batches itself."""
    return bool(iterator._auto_collation)


def source_of(iterator: Any) -> Source | None:
    if not is_followed(iterator):
        return None
    dataset = iterator._dataset
    streams = isinstance(dataset, IterableDataset)
    return Source(
        dataset, iterator._collate_fn, streams, iterator._num_workers, makes_batches(iterator)
    )


def batch_being_ordered(iterator: Any) -> int:
    """The number, within its epoch, of the batch whose indices the sampler is giving."""
    return int(iterator._send_idx if iterator._num_workers else iterator._num_yielded)


def batch_just_fetched(iterator: Any) -> int | None:
    if not iterator._num_workers:
        return int(iterator._num_yielded)
    return int(iterator._rcvd_idx) - 1 if getattr(iterator, "_in_order", True) else None


def is_first_batch(iterator: Any) -> bool:
    return not iterator._num_yielded


def has_given_one_batch(iterator: Any) -> bool:
    return bool(iterator._num_yielded == 1)


def fetch(source: Source, rows: list[int]) -> Any:
    """The batch of these rows, made in this process as a worker would make it."""
    fetcher = _utils.fetch._MapDatasetFetcher(
        source.dataset, source.makes_batches, source.collate, False
    )
    return fetcher.fetch(list(rows) if source.makes_batches or len(rows) > 1 else rows[0])


def set_collate(iterator: Any, collate: Callable[..., Any]) -> None:
    """Of an iterator with no workers."""
    iterator._dataset_fetcher.collate_fn = collate
