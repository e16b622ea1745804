"""Reads an attempt's facts back, for an auditor that resumes it or a query that merges it."""

import json
from typing import Any

from sqlalchemy import Connection, Table, select

from gradaudit_auditor.defaults import complete_incident
from gradaudit_auditor.history import Outline
from gradaudit_auditor.store import schema
from gradaudit_auditor.store.acknowledging import read_acknowledgements
from gradaudit_auditor.store.records import StoredAttempt, StoredRun, Summary, load_ending


def read_run(connection: Connection, run_id: str) -> StoredRun | None:
    runs, attempts = schema.runs, schema.attempts
    run = connection.execute(select(runs).where(runs.c.id == run_id)).first()
    if run is None:
        return None
    rows = connection.execute(select(attempts).where(attempts.c.run_id == run_id)).all()
    stored = StoredRun(
        label=run.label,
        ending=load_ending(run.ending),
        attempts={
            row.id: (json.loads(row.settings)["started"], Summary.load(row.summary)) for row in rows
        },
        heard={row.id: row.heard for row in rows},
        acknowledgements=read_acknowledgements(connection, [run_id]).get(run_id, {}),
    )
    incidents = schema.incidents
    for body in connection.scalars(select(incidents.c.body).where(incidents.c.run_id == run_id)):
        outline = Outline.of(complete_incident(json.loads(body)))
        stored.outlines.setdefault(outline.attempt, []).append(outline)
    return stored


def read_attempt(connection: Connection, run_id: str, attempt_id: str) -> StoredAttempt | None:
    runs, attempts = schema.runs, schema.attempts
    row = connection.execute(
        select(attempts, runs.c.name)
        .join(runs, runs.c.id == attempts.c.run_id)
        .where(attempts.c.run_id == run_id, attempts.c.id == attempt_id)
    ).first()
    if row is None:
        return None

    def rows(table: Table, *columns: str) -> list[Any]:
        query = select(*(table.c[column] for column in columns))
        query = query.where(table.c.run_id == run_id, table.c.attempt_id == attempt_id)
        return [tuple(found) for found in connection.execute(query)]

    return StoredAttempt(
        run_id=run_id,
        run_name=row.name,
        attempt_id=attempt_id,
        version=row.version,
        auditor=row.auditor,
        heard=row.heard,
        settings=row.settings,
        summary=Summary.load(row.summary),
        ranks=rows(schema.ranks, "rank", "payload"),
        models=rows(schema.models, "model", "payload"),
        findings=rows(schema.findings, "rank", "id", "revision", "received", "payload"),
        observations=rows(schema.observations, "subject", "model", "round", "body"),
        incident_hashes={id: hash(body) for id, body in rows(schema.incidents, "id", "body")},
    )
