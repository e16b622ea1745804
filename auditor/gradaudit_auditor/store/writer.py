"""Every write to the database. One thread at a time may use a `Store`."""

import json
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any

from sqlalchemy import Connection, Table, bindparam, delete, func, select, update
from sqlalchemy.dialects import postgresql, sqlite

from gradaudit_auditor.acknowledgements import Acknowledgements
from gradaudit_auditor.correlate.facts import Ending
from gradaudit_auditor.store import schema
from gradaudit_auditor.store.acknowledging import read_acknowledgements
from gradaudit_auditor.store.database import Database
from gradaudit_auditor.store.reading import read_attempt, read_run
from gradaudit_auditor.store.records import (
    Change,
    StoredAttempt,
    StoredRun,
    Summary,
    load_ending,
)
from gradaudit_auditor.store.refusals import accepted, all_plain, plain

_RUNS_PER_EXPIRY = 20
# Older SQLite takes 999 values in a statement.
_ROWS_PER_INSERT = 128
_IDS = {schema.runs.c.id, schema.attempts.c.id}
_BY_RUN = (
    schema.host_faults,
    schema.incidents,
    schema.observations,
    schema.findings,
    schema.models,
    schema.ranks,
    schema.attempts,
)


class Store:
    def __init__(self, target: str, auditor: str = "") -> None:
        """`auditor` tells this auditor's runs from those of others on a shared PostgreSQL."""
        self.database = Database(target, writing=True)
        self.auditor = auditor if self.database.path is None else ""
        self._insert = sqlite.insert if self.database.path else postgresql.insert
        self._file: tuple[int, int] | None = None
        self.reconnect()

    def reconnect(self) -> None:
        """Start afresh after a failure, with new tables if the database was lost."""
        self.database.engine.dispose()
        self.database.migrate()
        self._file = self._file_identity()

    def load(self, run_id: str, attempt_id: str) -> tuple[StoredRun | None, StoredAttempt | None]:
        self._follow_file()
        with self.database.transaction() as connection:
            self._lock_run(connection, run_id)
            return read_run(connection, run_id), read_attempt(connection, run_id, attempt_id)

    def recent_attempts(self, since: float, limit: int) -> list[tuple[str, str]]:
        """The run and attempt ids that this auditor served lately."""
        attempts = schema.attempts
        query = (
            select(attempts.c.run_id, attempts.c.id)
            .where(attempts.c.auditor == self.auditor, attempts.c.heard >= since)
            .order_by(attempts.c.heard.desc())
            .limit(limit)
        )
        with self.database.transaction() as connection:
            return [(row.run_id, row.id) for row in connection.execute(query)]

    def write(self, changes: Sequence[Change]) -> list[int | None]:
        """Commit together. Returns each attempt's new version, or None if another writer's won."""
        self._follow_file()
        versions: list[int | None] = [None] * len(changes)
        with self.database.transaction() as connection:
            # Auditors that share a database take their locks in one order.
            for index in sorted(range(len(changes)), key=lambda i: changes[i].rows.run_id):
                versions[index] = self._write(connection, changes[index])
        return versions

    def write_ahead(self, change: Change, count: int) -> bool:
        """Commit the next few findings of a large change. False if another writer has come first.

        They are not acknowledged before the rest is written, and so are sent again after a crash.
        """
        self._follow_file()
        with self.database.transaction() as connection:
            self._lock_run(connection, change.rows.run_id)
            old = self._stored(connection, change.rows)
            if old is None or old.version != change.rows.version:
                return False
            self._put_findings(connection, change, change.written_ahead + count)
        change.written_ahead += count
        return True

    def end_run(self, run_id: str, ending: Ending, now: float) -> list[str]:
        """Note the end for attempts yet to report. Returns the attempts that it may concern."""
        self._follow_file()
        runs = schema.runs
        with self.database.transaction() as connection:
            self._add_run(connection, run_id, now)
            known = load_ending(self._lock_run(connection, run_id).ending)
            text = json.dumps(asdict(ending.merged(known)))
            connection.execute(update(runs).where(runs.c.id == run_id).values(ending=text))
            run = read_run(connection, run_id)
        attempts = (
            sorted(run.attempts.items(), key=lambda item: (item[1][0], item[0])) if run else []
        )
        earlier = [id for id, (_, summary) in attempts[:-1] if summary.state == "running"]
        return earlier + [id for id, _ in attempts[-1:]]

    def expire(self, before: float) -> list[str]:
        """Delete some of the runs that last reported before a time, and return their ids."""
        runs = schema.runs
        query = select(runs.c.id).where(runs.c.updated < before).limit(_RUNS_PER_EXPIRY)
        with self.database.transaction() as connection:
            ids = list(connection.scalars(query.with_for_update(skip_locked=True)))
            if ids:
                delete_runs(connection, ids)
        return ids

    def totals(self, hosts: int) -> tuple[dict[str, float], dict[str, int]]:
        """This auditor's dropped reports by reason, and the faults of the worst hosts."""
        self._follow_file()
        dropped, faults = schema.dropped_reports, schema.host_faults
        by_reason = select(dropped.c.reason, dropped.c.total)
        by_reason = by_reason.where(dropped.c.auditor == self.auditor)
        total = func.sum(faults.c.faults)
        by_host = select(faults.c.host, total).group_by(faults.c.host)
        by_host = by_host.order_by(total.desc(), faults.c.host).limit(hosts)
        with self.database.transaction() as connection:
            return (
                {reason: count for reason, count in connection.execute(by_reason)},  # noqa: C416
                {host: int(count) for host, count in connection.execute(by_host)},
            )

    def acknowledgements(self, run_ids: Collection[str]) -> Acknowledgements:
        with self.database.transaction() as connection:
            return read_acknowledgements(connection, run_ids)

    def close(self) -> None:
        self.database.close()

    def _write(self, connection: Connection, change: Change) -> int | None:
        rows = change.rows
        runs, attempts = schema.runs, schema.attempts
        run = self._lock_run(connection, rows.run_id)
        if run is None:
            self._add_run(connection, rows.run_id, rows.heard)
            run = self._lock_run(connection, rows.run_id)
        old = self._stored(connection, rows)
        if (old.version if old else 0) != rows.version:
            return None
        version = rows.version if change.heartbeat and old else rows.version + 1
        names = (run.name or rows.run_name, run.label or change.label)
        times = (run.started, max(run.updated, rows.heard))
        self._put(connection, runs, (rows.run_id,), [(*names, *times, run.ending)])
        summary = (version, rows.auditor, rows.heard, rows.settings, rows.summary.dump())
        key = (rows.run_id, rows.attempt_id)
        self._put(connection, attempts, key, [summary])
        self._put(connection, schema.ranks, key, rows.ranks)
        self._put(connection, schema.models, key, rows.models)
        self._put_findings(connection, change, len(change.reports))
        self._put(connection, schema.observations, key, rows.observations)
        self._write_incidents(connection, change)
        if rows.summary.dropped:
            counted = Summary.load(old.summary).dropped if old else {}
            self._count_dropped(connection, rows.summary.dropped, counted)
        return version

    def _stored(self, connection: Connection, rows: StoredAttempt) -> Any:
        attempts = schema.attempts
        query = select(attempts.c.version, attempts.c.summary)
        query = query.where(attempts.c.run_id == rows.run_id, attempts.c.id == rows.attempt_id)
        return connection.execute(query).first()

    def _put_findings(self, connection: Connection, change: Change, until: int) -> None:
        reports = change.reports[change.written_ahead : until]
        rows = (
            (each.rank, each.id, each.revision, each.received, each.payload) for each in reports
        )
        self._put(connection, schema.findings, (change.rows.run_id, change.rows.attempt_id), rows)

    def _write_incidents(self, connection: Connection, change: Change) -> None:
        rows, incidents, faults = change.rows, schema.incidents, schema.host_faults
        for table, column, ids in (
            (faults, "incident_id", change.withdrawn + [record.id for record in change.incidents]),
            (incidents, "id", change.withdrawn),
        ):
            if ids:
                connection.execute(
                    delete(table).where(
                        table.c.run_id == rows.run_id, table.c[column] == bindparam("gone")
                    ),
                    [{"gone": id} for id in ids],
                )
        owner = (rows.run_id, rows.attempt_id, rows.run_name)
        self._put(
            connection,
            incidents,
            (),
            [(one.id, *owner, one.kind, one.time, one.body) for one in change.incidents],
        )
        self._put(
            connection,
            faults,
            (rows.run_id,),
            [(one.id, *at, one.last_time) for one in change.incidents for at in one.host_faults],
        )

    def _count_dropped(
        self, connection: Connection, dropped: dict[str, int], counted: dict[str, int]
    ) -> None:
        table = schema.dropped_reports
        for reason, total in sorted(dropped.items()):
            if (more := float(total - counted.get(reason, 0))) > 0:
                insert = self._insert(table).values(auditor=self.auditor, reason=reason, total=more)
                connection.execute(
                    insert.on_conflict_do_update(
                        index_elements=table.primary_key, set_={"total": table.c.total + more}
                    )
                )

    def _put(
        self,
        connection: Connection,
        table: Table,
        key: tuple[object, ...],
        rows: Iterable[tuple[object, ...]],
    ) -> None:
        """Insert or replace rows, each of which is `key` and the table's remaining columns."""
        rows = iter(rows)
        mark = "?" if self.database.path else "%s"

        def write(chunk: Sequence[tuple[object, ...]]) -> None:
            values = tuple(value for row in chunk for value in row)
            connection.exec_driver_sql(_upsert(table, len(chunk), mark), values)

        # Each statement costs this thread a wait for the interpreter's lock, so they are few.
        while chunk := [key + row for row in islice(rows, _ROWS_PER_INSERT)]:
            if all_plain(chain.from_iterable(chunk)):
                write(chunk)
            elif not accepted(connection, partial(write, chunk)):
                for row in chunk:
                    if not accepted(connection, partial(write, [row])):
                        write([_plain_row(table, row)])

    def _add_run(self, connection: Connection, id: str, now: float) -> None:
        insert = self._insert(schema.runs).on_conflict_do_nothing()
        connection.execute(insert.values(id=id, name="", label="", started=now, updated=now))

    def _lock_run(self, connection: Connection, run_id: str) -> Any:
        runs = schema.runs
        return connection.execute(select(runs).where(runs.c.id == run_id).with_for_update()).first()

    def _file_identity(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self.database.path or "")
        except OSError:
            return None
        return status.st_dev, status.st_ino

    def _follow_file(self) -> None:
        """SQLite would go on writing to a file that has been deleted."""
        if self.database.path is not None and self._file_identity() != self._file:
            self.reconnect()


def delete_runs(connection: Connection, ids: Sequence[str]) -> None:
    for table in _BY_RUN:
        connection.execute(delete(table).where(table.c.run_id.in_(ids)))
    connection.execute(delete(schema.runs).where(schema.runs.c.id.in_(ids)))


def _plain_row(table: Table, row: tuple[object, ...]) -> tuple[object, ...]:
    """The ids of a run and an attempt stay, since rows are found by them."""
    return tuple(
        value if column in _IDS or column.name in ("run_id", "attempt_id") else plain(value)
        for column, value in zip(table.c, row, strict=True)
    )


@lru_cache(maxsize=256)
def _upsert(table: Table, rows: int, mark: str) -> str:
    """Both databases take this form. SQLAlchemy would compile it afresh for every batch."""
    names = ", ".join(f'"{column.name}"' for column in table.c)
    keys = ", ".join(f'"{column.name}"' for column in table.primary_key)
    replaced = ", ".join(f'"{c.name}" = excluded."{c.name}"' for c in table.c if not c.primary_key)
    values = ", ".join([f"({', '.join([mark] * len(table.c))})"] * rows)
    return (
        f"INSERT INTO {table.name} ({names}) VALUES {values}"
        f" ON CONFLICT ({keys}) DO UPDATE SET {replaced}"
    )
