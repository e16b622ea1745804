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
# A larger file is not read through. SQLite still notices at once if it was cut short.
_CHECKED_BYTES = 16 << 20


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


def defect_of(path: Path) -> str | None:
    """Why the file is of no use as a store, if it is not. One that is busy is sound."""
    try:
        if not (size := path.stat().st_size):
            return "is empty"
        with contextlib.closing(open_to_read(path)) as connection:
            connection.execute("SELECT name FROM sqlite_master").fetchall()
            checked = size <= _CHECKED_BYTES
            if checked and connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                return "is damaged: it fails SQLite's check"
    except FileNotFoundError:
        return None
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    except sqlite3.OperationalError as error:
        return None if "locked" in str(error) else f"cannot be read: {error}"
    except sqlite3.DatabaseError as error:
        return f"is damaged: {error}"
    return None


def has_tables(path: Path) -> bool:
    """False for a file whose writer is only now starting, or had no room to."""
    with contextlib.suppress(sqlite3.Error, OSError), contextlib.closing(open_to_read(path)) as db:
        return db.execute("SELECT 1 FROM sqlite_master").fetchone() is not None
    return True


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
