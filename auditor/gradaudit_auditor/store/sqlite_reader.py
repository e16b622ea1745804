"""Opens a SQLite file for a query: nothing in it changes, and its disk may be read-only."""

import contextlib
import os
import shutil
import sqlite3
import tempfile
from pathlib import Path
from urllib.parse import quote

BUSY_SECONDS = 10
_LOGS = ("-wal", "-journal")


def uri(path: Path, parameters: str) -> str:
    return f"file:{quote(os.fsencode(path.absolute()))}?{parameters}"


def open_to_read(path: Path) -> sqlite3.Connection:
    path = Path(os.path.realpath(path))
    try:
        return _open(path, "mode=ro")
    except sqlite3.OperationalError as error:
        # SQLite would have to write: to undo a killed writer's work, or to index its log.
        if not path.is_file() or "locked" in str(error):
            raise
    if not any(_log(path, suffix).exists() for suffix in _LOGS):
        return _open(path, "mode=ro&immutable=1")
    return _open_copy(path)


def _open_copy(path: Path) -> sqlite3.Connection:
    with tempfile.TemporaryDirectory(prefix="gradaudit-") as folder:
        copy = Path(shutil.copyfile(path, Path(folder, "copy.db")))
        for suffix in _LOGS:
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(_log(path, suffix), _log(copy, suffix))
        with contextlib.closing(sqlite3.connect(copy)) as recovering:
            recovering.execute("PRAGMA journal_mode=DELETE")
        # The open file outlasts its folder.
        return _open(copy, "mode=ro&immutable=1")


def _open(path: Path, parameters: str) -> sqlite3.Connection:
    connection = sqlite3.connect(
        uri(path, parameters), BUSY_SECONDS, uri=True, isolation_level=None, check_same_thread=False
    )
    try:
        connection.execute("PRAGMA schema_version")
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def _log(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)
