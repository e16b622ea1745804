"""Acknowledgements, as rows of `observations` whose `model` is the incident's id."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

from sqlalchemy import Connection, delete, insert, select

from gradaudit_auditor.acknowledgements import Acknowledgement, Acknowledgements
from gradaudit_auditor.errors import AuditorError
from gradaudit_auditor.store import schema
from gradaudit_auditor.store.database import Database

_SUBJECT = "acknowledged"


def read_acknowledgements(connection: Connection, run_ids: Collection[str]) -> Acknowledgements:
    table = schema.observations
    query = select(table.c.run_id, table.c.model, table.c.body).where(
        schema.among(table.c.run_id, run_ids), table.c.subject == _SUBJECT
    )
    found: Acknowledgements = {}
    for run_id, id, body in connection.execute(query) if run_ids else ():
        found.setdefault(run_id, {})[id] = Acknowledgement.load(body)
    return found


def write_acknowledgement(
    database: Database, incident: Mapping[str, Any], acknowledgement: Acknowledgement | None
) -> None:
    """It replaces an earlier one. None takes that back."""
    runs, table = schema.runs, schema.observations
    key = {
        "run_id": incident["run_id"],
        "attempt_id": incident["attempt"],
        "subject": _SUBJECT,
        "model": incident["id"],
        "round": 0,
    }
    with database.transaction() as connection:
        run = select(runs.c.id).where(runs.c.id == incident["run_id"]).with_for_update()
        if connection.scalar(run) is None:
            raise AuditorError(f"the run of incident {incident['id']} has just been deleted")
        connection.execute(delete(table).filter_by(**key))
        if acknowledgement is not None:
            connection.execute(insert(table).values(**key, body=acknowledgement.dump()))


def acknowledge_in(
    target: str, incident: Mapping[str, Any], acknowledgement: Acknowledgement | None
) -> None:
    """With no auditor between. One that serves this database notices at its next upkeep."""
    with contextlib.closing(Database(target, writing=True)) as database:
        write_acknowledgement(database, incident, acknowledgement)
