"""The embedded store: SQLite files under `--dir`, each with at most one writer.

A file is named after its node, because locks cannot be trusted between the machines that share a
network filesystem. Jobs that run on one node at the same time take the next free number.
"""

import contextlib
import fcntl
import itertools
import os
import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gradaudit.options import Options
from gradaudit.run_dir.gitignore import make_ignored_folder
from gradaudit_auditor.store.sqlite_reader import defect_of, has_tables
from gradaudit_cli.render.text import say


@dataclass(frozen=True, slots=True)
class StoreFiles:
    sound: list[Path]
    # What is wrong with each of the others.
    defects: dict[Path, str]


def folder_meant(path: Path) -> Path:
    """A job's `--dir`, given that, the `store` in it, or the folder in which the job ran."""
    if any(os.path.isdir(path / part) for part in ("store", "spool", "capsules")):
        return path
    if path.name == "store" and any(path.glob("*.db")):
        return path.parent
    return path / Options().dir if os.path.isdir(path / Options().dir) else path


def store_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("store/*.db") if path.stat().st_size)


def checked_files(folder: Path) -> StoreFiles:
    """A store that may not be listed is an error, and must not pass for an empty one."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        os.listdir(folder / "store")
    found = {path: defect_of(path) for path in sorted(folder.glob("store/*.db"))}
    return StoreFiles(
        [path for path, defect in found.items() if not defect and has_tables(path)],
        {path: defect for path, defect in found.items() if defect},
    )


def store_folder(db: str, dir: Path) -> Path | None:
    """The folder whose store `--db` and `--dir` name, or None if they name one database."""
    if not db:
        return dir
    return folder_meant(Path(db)) if os.path.isdir(db) else None


@contextlib.contextmanager
def database_to_write(db: str, dir: Path) -> Iterator[str]:
    if (folder := store_folder(db, dir)) is None:
        yield db
        return
    path = claim_store_file(folder)
    try:
        yield str(path)
    finally:
        discard_if_empty(path)


def discard_if_empty(claimed: Path) -> None:
    """On a full disk a file is created and stays empty. It must not pass for one that was cut."""
    with contextlib.suppress(OSError):
        if not claimed.stat().st_size:
            claimed.unlink()


def claim_store_file(folder: Path) -> Path:
    """Return a sound file that nobody else writes until this process ends."""
    store = folder / "store"
    make_ignored_folder(store)
    node = re.sub(r"[^\w.-]", "_", socket.gethostname())
    for number in itertools.count(1):
        try:
            lock = os.open(store / f"{node}.{number}.lock", os.O_WRONLY | os.O_CREAT, 0o600)
        except PermissionError:
            if os.access(store, os.W_OK):
                continue  # another user's
            raise
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(lock)
            if not isinstance(error, BlockingIOError):
                break
        else:
            path = store / f"{node}.{number}.db"
            if not (defect := defect_of(path)):
                return path
            say(f"{path} {defect}; it is left as it is, and another file takes its place")
            os.close(lock)
    # This filesystem has no locks.
    return store / f"{node}.pid{os.getpid()}.db"
