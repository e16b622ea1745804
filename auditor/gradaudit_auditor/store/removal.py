"""Listing and removing the runs of a SQLite file, for `gradaudit clean`."""

import contextlib
import sqlite3
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sqlalchemy import select

from gradaudit_auditor.errors import AuditorError
from gradaudit_auditor.queries.documents import AttemptRow
from gradaudit_auditor.store import schema
from gradaudit_auditor.store.database import Database
from gradaudit_auditor.store.records import Summary
from gradaudit_auditor.store.sqlite_reader import BUSY_SECONDS, uri
from gradaudit_auditor.store.writer import delete_runs

# Older SQLite takes 999 values in a statement.
_RUNS_AT_ONCE = 500


@dataclass(slots=True)
class RunInFile:
    id: str
    name: str
    updated: float
    running: bool = False
    incidents: set[str] = field(default_factory=set)
    # The processes that had findings, after which their capsules are named.
    processes: set[str] = field(default_factory=set)


def stored_runs(file: Path) -> list[RunInFile]:
    runs, attempts, incidents, findings = (
        table.c for table in (schema.runs, schema.attempts, schema.incidents, schema.findings)
    )
    database = Database(str(file), writing=False)
    with contextlib.closing(database), database.transaction() as connection:
        if database.revision(connection) is None:
            return []
        rows = connection.execute(select(runs.id, runs.name, runs.updated))
        found = {row.id: RunInFile(*row) for row in rows}
        for row in connection.execute(select(attempts.run_id, attempts.heard, attempts.summary)):
            summary = Summary.load(row.summary)
            attempt = AttemptRow(id="", started=0, heard=row.heard, world_size=0, summary=summary)
            found[row.run_id].running |= attempt.running(time.time())
        for run_id, id in connection.execute(select(incidents.run_id, incidents.id)):
            found[run_id].incidents.add(id)
        for run_id, id in connection.execute(select(findings.run_id, findings.id)):
            found[run_id].processes.add(id.rpartition("-")[0])
    return list(found.values())


def remove_runs(file: Path, ids: Sequence[str]) -> None:
    """Delete them, and give their space back to the filesystem."""
    database = Database(str(file), writing=True)
    with contextlib.closing(database):
        database.migrate()
        with database.transaction() as connection:
            for start in range(0, len(ids), _RUNS_AT_ONCE):
                delete_runs(connection, ids[start : start + _RUNS_AT_ONCE])
    try:
        with contextlib.closing(
            sqlite3.connect(uri(file, "mode=rw"), BUSY_SECONDS, uri=True)
        ) as own:
            own.execute("VACUUM")
            own.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    except sqlite3.Error as error:
        raise AuditorError(
            f"the runs are gone from {file}, but it cannot shrink: {error}"
        ) from None
