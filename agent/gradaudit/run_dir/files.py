"""Making folders and files that are their owner's alone, and files that appear whole."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

# A file that is being written has these around a random name, until it is whole.
PARTIAL_PREFIX, PARTIAL_SUFFIX = ".gradaudit-", ".partial"


def make_private_folder(folder: Path) -> None:
    """Make it and its missing parents, for their owner alone. One that exists keeps its mode."""
    if not os.path.lexists(folder.parent):
        make_private_folder(folder.parent)
    folder.mkdir(0o700, exist_ok=True)


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a file, readable by its owner alone, that replaces `path` when the block succeeds."""
    make_private_folder(path.parent)
    descriptor, partial = tempfile.mkstemp(PARTIAL_SUFFIX, PARTIAL_PREFIX, path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with atomic_file(path) as file:
        file.write(data)
