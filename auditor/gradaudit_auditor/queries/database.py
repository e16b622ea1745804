"""Answers from a database, of this release's schema or any older one."""

import contextlib
import json
import math
import time
from collections.abc import Collection, Generator, Iterable, Iterator
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, or_, select, tuple_

from gradaudit_auditor.acknowledgements import Acknowledgements
from gradaudit_auditor.defaults import complete_incident
from gradaudit_auditor.errors import AuditorError, BadRequestError
from gradaudit_auditor.ingest.checks import clean_name
from gradaudit_auditor.queries import documents
from gradaudit_auditor.queries.documents import AttemptRow, HostFault, RunRow
from gradaudit_auditor.queries.interface import (
    DEFAULT_LIMIT,
    MAX_LIMIT,
    Document,
    Page,
    Queries,
    is_running,
    name_matches,
)
from gradaudit_auditor.queries.layers import layer_documents
from gradaudit_auditor.queries.links import link
from gradaudit_auditor.queries.vitals import history_documents, ranks_document
from gradaudit_auditor.store import schema
from gradaudit_auditor.store.acknowledging import read_acknowledgements
from gradaudit_auditor.store.database import Database
from gradaudit_auditor.store.reading import read_attempt
from gradaudit_auditor.store.records import StoredAttempt, Summary
from gradaudit_auditor.store.schema import among

# A page ends early once it is this large.
PAGE_BYTES = 16 << 20
# How many earlier non-finite incidents are searched for the one that poisoned a checkpoint.
_SEARCHED_FOR_POISON = 2000


class NotAStoreError(AuditorError):
    """The database holds no tables of ours."""


class Selection(NamedTuple):
    """Which runs a query is about. What is empty selects all."""

    name: str | None = None
    name_pattern: str | None = None
    run_id: str | None = None
    # Only runs that have reported since then.
    heard_since: float | None = None
    # Of their incidents, only those of these attempts.
    attempts: Collection[str] = ()


class DatabaseQueries(Queries):
    def __init__(self, target: str) -> None:
        self._database = Database(target, writing=False)

    def runs(
        self,
        *,
        name: str | None = None,
        name_pattern: str | None = None,
        run_id: str | None = None,
        limit: int = MAX_LIMIT,
    ) -> list[Document]:
        chosen = Selection(name, name_pattern, run_id)
        rows = self.run_rows(chosen, limit=max(1, min(limit, MAX_LIMIT)))
        return documents.run_documents(rows, self, time.time())

    def running(self) -> list[Document]:
        now = time.time()
        rows = self.run_rows(Selection(heard_since=now - documents.LOST_SECONDS))
        return [run for run in documents.run_documents(rows, self, now) if is_running(run)]

    def incidents(
        self,
        *,
        name: str | None = None,
        name_pattern: str | None = None,
        run_id: str | None = None,
        kind: str | None = None,
        since: float | None = None,
        limit: int = DEFAULT_LIMIT,
        page: str | None = None,
        attempts: Collection[str] = (),
    ) -> Page:
        chosen = Selection(name, name_pattern, run_id, attempts=attempts)
        rows = self.incident_rows(chosen, kind=kind, since=since, limit=limit, page=page)
        with contextlib.closing(rows):
            found = make_page(rows, limit)
        link(found.incidents, self)
        return found

    def incident(self, id: str) -> Document:
        prefix = documents.id_prefix(id)
        found = documents.only_match(prefix, self.matches(prefix))
        link([found], self)
        return found

    def hosts(self) -> list[Document]:
        return documents.host_documents(self.host_faults())

    def layers(self, run_id: str) -> list[Document]:
        run_id = stored_form(run_id)
        return layer_documents(self.attempts_of([run_id]).get(run_id, []), self.layer_rows(run_id))

    def layer_rows(self, run_id: str) -> list[tuple[str, str, str]]:
        """The attempt, the model and the body of each history."""
        table = schema.observations
        query = select(table.c.attempt_id, table.c.model, table.c.body).where(
            table.c.run_id == stored_form(run_id), table.c.subject == schema.LAYERS
        )
        with self._reading() as connection:
            return [(row.attempt_id, row.model, row.body) for row in connection.execute(query)]

    def history(self, run_id: str, attempt: str | None = None) -> list[Document]:
        runs = self.run_rows(Selection(run_id=run_id)) if run_id else []
        return history_documents(runs[0], attempt, [self]) if runs else []

    def ranks(self, run_id: str, attempt: str | None = None) -> Document | None:
        runs = self.run_rows(Selection(run_id=run_id)) if run_id else []
        return ranks_document(runs[0], attempt, [self], time.time()) if runs else None

    def attempts_observed(self, run_id: str, subjects: Iterable[str]) -> set[str]:
        table = schema.observations
        query = select(table.c.attempt_id).filter_by(run_id=run_id)
        with self._reading() as connection:
            return set(connection.scalars(query.where(table.c.subject.in_(subjects))))

    def observed(self, run_id: str, attempt: str, subject: str) -> list[tuple[str, str]]:
        table = schema.observations
        query = select(table.c.model, table.c.body)
        query = query.filter_by(run_id=run_id, attempt_id=attempt, subject=subject)
        with self._reading() as connection:
            return [(row.model, row.body) for row in connection.execute(query)]

    def payloads(self, table: str, run_id: str, attempt: str) -> list[bytes]:
        query = select(schema.metadata.tables[table].c.payload)
        with self._reading() as connection:
            return list(connection.scalars(query.filter_by(run_id=run_id, attempt_id=attempt)))

    def acknowledgements(self, run_ids: Collection[str]) -> Acknowledgements:
        with self._reading() as connection:
            return read_acknowledgements(connection, run_ids)

    def close(self) -> None:
        self._database.close()

    def attempts_of(self, run_ids: Collection[str]) -> dict[str, list[str]]:
        rows = self._run_rows([among(schema.runs.c.id, run_ids)], None) if run_ids else []
        return {run.id: run.attempt_ids() for run in rows}

    def incidents_of(self, run_ids: Collection[str]) -> list[Document]:
        table = schema.incidents
        query = select(table.c.body).where(among(table.c.run_id, run_ids))
        return self._bodies(query) if run_ids else []

    def incidents_named(self, ids: Collection[str]) -> list[Document]:
        table = schema.incidents
        return self._bodies(select(table.c.body).where(among(table.c.id, ids))) if ids else []

    def poisonings(self, before: float) -> list[Document]:
        table = schema.incidents
        recent = (
            select(table.c.body)
            .where(table.c.kind == "nonfinite", table.c.time < before)
            .order_by(table.c.time.desc())
            .limit(_SEARCHED_FOR_POISON)
            .subquery()
        )
        # Only a sieve, which spares parsing the rest. Older releases wrote only the second.
        marks = ('"poisoned":{', '"weights_poisoned":true')
        return self._bodies(select(recent).where(or_(*map(recent.c.body.contains, marks))))

    def run_rows(self, chosen: Selection, *, limit: int | None = None) -> list[RunRow]:
        runs = schema.runs
        filters = self._filters(chosen, runs.c.name, runs.c.id)
        if chosen.heard_since is not None:
            filters.append(runs.c.updated >= chosen.heard_since)
        return self._run_rows(filters, limit)

    def _run_rows(self, filters: list[ColumnElement[bool]], limit: int | None) -> list[RunRow]:
        runs, attempts = schema.runs, schema.attempts
        chosen = (
            select(runs.c.id, runs.c.name, runs.c.started)
            .where(runs.c.name != "", *filters)
            .order_by(runs.c.started.desc(), runs.c.id)
            .limit(limit)
            .subquery()
        )
        query = (
            select(attempts, chosen.c.name, chosen.c.started)
            .join(chosen, chosen.c.id == attempts.c.run_id)
            .order_by(chosen.c.started.desc(), chosen.c.id)
        )
        found: dict[str, RunRow] = {}
        with self._reading() as connection:
            for row in connection.execute(query):
                run = RunRow(id=row.run_id, name=row.name, started=row.started, attempts=[])
                settings = json.loads(row.settings)
                found.setdefault(row.run_id, run).attempts.append(
                    AttemptRow(
                        id=row.id,
                        started=settings["started"],
                        heard=row.heard,
                        world_size=settings["world_size"],
                        summary=Summary.load(row.summary),
                    )
                )
        return list(found.values())

    def incident_rows(
        self,
        chosen: Selection,
        *,
        kind: str | None,
        since: float | None,
        limit: int | None,
        page: str | None,
    ) -> Generator[tuple[float, int, Document], None, None]:
        """Each incident's time, size and document, with one more than `limit` if there is one."""
        table = schema.incidents
        query = (
            select(table.c.time, table.c.body)
            .where(
                *self._filters(chosen, table.c.run_name, table.c.run_id),
                *_equal((table.c.kind, kind)),
            )
            .order_by(table.c.time.desc(), table.c.id.desc())
        )
        if chosen.attempts:
            query = query.where(table.c.attempt_id.in_(list(map(stored_form, chosen.attempts))))
        if limit is not None:
            query = query.limit(max(1, min(limit, MAX_LIMIT)) + 1)
        if since is not None:
            if math.isnan(since):
                raise BadRequestError("since must be a number")
            query = query.where(table.c.time >= since)
        if page:
            query = query.where(tuple_(table.c.time, table.c.id) < documents.parse_page_token(page))
        with self._reading() as connection:
            for row in connection.execute(query):
                yield row.time, len(row.body), complete_incident(json.loads(row.body))

    def matches(self, prefix: str) -> list[Document]:
        table = schema.incidents
        query = select(table.c.body).where(table.c.id >= prefix, table.c.id < prefix + "g")
        return self._bodies(query.order_by(table.c.id).limit(3))

    def host_faults(self) -> list[HostFault]:
        with self._reading() as connection:
            return [HostFault(*row) for row in connection.execute(select(schema.host_faults))]

    def stored_attempt(self, run_id: str, attempt_id: str) -> StoredAttempt | None:
        with self._reading() as connection:
            return read_attempt(connection, run_id, attempt_id)

    def _bodies(self, query: Select[Any]) -> list[Document]:
        with self._reading() as connection:
            return [complete_incident(json.loads(body)) for body in connection.scalars(query)]

    def _filters(
        self, chosen: Selection, name: ColumnElement[str], run_id: ColumnElement[str]
    ) -> list[ColumnElement[bool]]:
        filters = _equal((name, chosen.name), (run_id, chosen.run_id))
        if chosen.name_pattern:
            pattern = stored_form(chosen.name_pattern)
            with self._reading() as connection:
                names = connection.scalars(select(schema.runs.c.name).distinct())
                filters.append(among(name, [n for n in names if name_matches(n, pattern)]))
        return filters

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Connection]:
        name = self._database.name
        with self._database.transaction() as connection:
            if self._database.revision(connection) is None:
                raise NotAStoreError(f"{name} is empty, or is not a gradaudit database")
            yield connection


def make_page(rows: Iterable[tuple[float, int, Document]], limit: int) -> Page:
    incidents: list[Document] = []
    total, token = 0, None
    for when, size, document in rows:
        if len(incidents) >= max(1, min(limit, MAX_LIMIT)) or total > PAGE_BYTES:
            return Page(incidents, token)
        incidents.append(document)
        total += size
        token = documents.page_token(when, document["id"])
    return Page(incidents)


def _equal(*filters: tuple[ColumnElement[str], str | None]) -> list[ColumnElement[bool]]:
    return [column == stored_form(value) for column, value in filters if value]


def stored_form(name: str) -> str:
    return clean_name(name.encode(errors="replace").decode())
