"""Puts spooled reports into a database when no auditor is there to take them."""

from collections.abc import Iterable
from pathlib import Path

from gradaudit_protos.v1.ingest_pb2 import Batch, RunEnd


def import_batches(db: str | Path, batches: Iterable[Batch], end: RunEnd | None = None) -> int:
    """Commit the batches, then the run's end, creating the database if need be.

    Returns how many batches were refused as malformed. Importing twice changes nothing. Raises
    `AuditorError` if the database cannot be written.
    """
    raise NotImplementedError
