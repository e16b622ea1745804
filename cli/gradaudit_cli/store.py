"""The embedded store: SQLite files under `--dir`, each with at most one writer.

A file is named after its node, because locks cannot be trusted between the machines that share a
network filesystem. Jobs that run on one node at the same time take the next free number.
"""

import fcntl
import itertools
import os
import re
import socket
from pathlib import Path

from gradaudit.gitignore import make_ignored_folder
from gradaudit.options import Options


def folder_meant(path: Path) -> Path:
    """A job's `--dir`, given that, the `store` in it, or the folder in which the job ran."""
    if any(os.path.isdir(path / part) for part in ("store", "spool", "capsules")):
        return path
    if path.name == "store" and any(path.glob("*.db")):
        return path.parent
    return path / Options().dir if os.path.isdir(path / Options().dir) else path


def store_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("store/*.db") if path.stat().st_size)


def store_folder(db: str, dir: Path) -> Path | None:
    """The folder whose store `--db` and `--dir` name, or None if they name one database."""
    if not db:
        return dir
    return folder_meant(Path(db)) if os.path.isdir(db) else None


def database_to_write(db: str, dir: Path) -> str:
    folder = store_folder(db, dir)
    return db if folder is None else str(claim_store_file(folder))


def claim_store_file(folder: Path) -> Path:
    """Return a file that nobody else writes until this process ends."""
    store = folder / "store"
    make_ignored_folder(store)
    node = re.sub(r"[^\w.-]", "_", socket.gethostname())
    for number in itertools.count(1):
        try:
            lock = os.open(store / f"{node}.{number}.lock", os.O_WRONLY | os.O_CREAT, 0o644)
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
            return store / f"{node}.{number}.db"
    # This filesystem has no locks.
    return store / f"{node}.pid{os.getpid()}.db"
