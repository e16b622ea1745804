"""`gradaudit acknowledge`."""

import getpass
import os
import re
import time
from collections.abc import Iterator

import click

from gradaudit_auditor.errors import AuditorError, BadRequestError, NotFoundError
from gradaudit_auditor.queries import Document, open_database
from gradaudit_cli.client import credentials_from_env
from gradaudit_cli.commands.flags import latest_of_flag, source_flags
from gradaudit_cli.errors import Failure
from gradaudit_cli.render.text import plain
from gradaudit_cli.source import ANSWER_SECONDS, Source
from gradaudit_cli.store import checked_files, store_folder


@click.command(
    epilog="""\b
Examples:
  gradaudit acknowledge 7f3a9c21 --note 'node-17 is drained; restarting from step 40000'
  gradaudit acknowledge 7f3a9c21 --undo""",
)
@click.argument("id")
@source_flags
@latest_of_flag
@click.option("--note", "-m", metavar="TEXT", default="", help="What is being done about it.")
@click.option("--undo", is_flag=True, help="Take the acknowledgement back.")
def acknowledge(id: str, source: Source, note: str, undo: bool) -> None:
    """Say that an incident is being seen to, which ends its alert.

    An auditor asks for the reporting token, GRADAUDIT_TOKEN, and also for the reading token unless
    ID is whole.
    """
    note = note.strip().encode(errors="replace").decode()
    if source.auditor:
        id = _through_auditor(id.strip().lower(), source, note, undo)
    else:
        id = _in_store(source.incident(id), source, note, undo)
    click.echo(plain(f"Incident {id} is {'no longer ' if undo else ''}acknowledged."))


def _through_auditor(id: str, source: Source, note: str, undo: bool) -> str:
    credentials = credentials_from_env(reading=False)
    from gradaudit_auditor.correlate.incident import ID_LENGTH
    from gradaudit_auditor.queries.remote import RemoteQueries
    from gradaudit_protos.connect import auditor_for

    addresses = source.auditor
    try:
        incident = source.incident(id)
    except (NotFoundError, BadRequestError):
        raise
    except AuditorError:
        if not re.fullmatch(f"[0-9a-f]{{{ID_LENGTH}}}", id):
            raise
    else:
        # The run's own auditor ends the alert at once, where another would take half a minute.
        id, addresses = incident["id"], f"{auditor_for(addresses, incident['run_id'])},{addresses}"
    with RemoteQueries(addresses, credentials, ANSWER_SECONDS) as auditor:
        auditor.acknowledge(id, note=note, by=_operator(), undo=undo)
    return id


def _in_store(incident: Document, source: Source, note: str, undo: bool) -> str:
    from gradaudit_auditor.acknowledgements import Acknowledgement
    from gradaudit_auditor.store.acknowledging import acknowledge_in

    said = Acknowledgement.of(incident, _operator(), note, time.time())
    for database in list(_databases_of(incident["run_id"], source)):
        acknowledge_in(database, incident, None if undo else said)
    return str(incident["id"])


def _databases_of(run_id: str, source: Source) -> Iterator[str]:
    from gradaudit_auditor.store.database import on_local_disk

    if (folder := store_folder(source.db, source.dir)) is None:
        yield source.db
        return
    for path in checked_files(folder).sound:
        with open_database(path) as file:
            if not file.runs(run_id=run_id):
                continue
            if file.running() and not on_local_disk(path):
                raise Failure(
                    f"a running job writes {path}, on a filesystem whose locks cannot be trusted:"
                    " try again when it has ended"
                )
        yield str(path)


def _operator() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"user {os.getuid()}"
