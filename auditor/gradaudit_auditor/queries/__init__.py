"""Read runs, incidents and hosts from a database, an auditor or several nodes' files.

Each source imports only what it needs, since a query command must start fast.
"""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gradaudit_auditor.errors import AuditorError
from gradaudit_auditor.queries.interface import Document, Page, Queries

if TYPE_CHECKING:
    from gradaudit_protos.connect import Credentials

__all__ = [
    "AuditorError",
    "Document",
    "Page",
    "Queries",
    "open_auditor",
    "open_database",
    "open_files",
]


def open_database(target: str | Path) -> Queries:
    """Read a SQLite file or a `postgresql://` URL. Nothing is created or changed."""
    from gradaudit_auditor.queries.database import DatabaseQueries

    return DatabaseQueries(str(target))


def open_auditor(
    address: str,
    credentials: "Credentials",
    *,
    timeout: float = 10,
    own_attempts: Collection[str] = (),
) -> Queries:
    """Ask an auditor, or the first of a comma-separated list that answers.

    A job that names its `own_attempts` can read those by run id with the reporting token.
    """
    from gradaudit_auditor.queries.remote import RemoteQueries

    return RemoteQueries(address, credentials, timeout, own_attempts)


def open_files(paths: Sequence[Path]) -> Queries:
    """Read the SQLite files of several nodes as one store."""
    if len(paths) == 1:
        return open_database(paths[0])
    from gradaudit_auditor.queries.merged import MergedQueries

    return MergedQueries(paths)
