"""`gradaudit deliver`."""

from contextlib import closing

import click

from gradaudit_auditor.errors import AuditorError
from gradaudit_cli.client import credentials_from_env, quieten_grpc
from gradaudit_cli.commands.flags import source_flags
from gradaudit_cli.errors import Failure
from gradaudit_cli.render.text import counted, say
from gradaudit_cli.source import Source
from gradaudit_cli.store import database_to_write

_CALL_SECONDS = 10.0


@click.command(
    epilog="""\b
Examples:
  gradaudit deliver --auditor auditor:7070
  gradaudit deliver --dir /scratch/run-17/.gradaudit""",
)
@source_flags
def deliver(source: Source) -> int:
    """Send the findings that an ended job left in its spool.

    They are under --dir, and with no --auditor or --db they go into the store there. A file is
    deleted once it is committed. Exits 1 if any had to be kept.
    """
    quieten_grpc()
    from gradaudit.report.spool import spooled_files, spooled_goodbyes
    from gradaudit_cli.delivery import Courier, import_spool

    if not source.dir.is_dir():
        raise Failure(f"there is no folder {source.dir}; give the job's --dir")
    paths = spooled_files(source.dir) + spooled_goodbyes(source.dir)
    if not paths:
        click.echo("The spool is empty.")
        return 0
    try:
        if source.auditor:
            credentials = credentials_from_env(reading=False)
            with closing(Courier(source.auditor, credentials, _CALL_SECONDS)) as courier:
                outcome = courier.deliver(paths)
        else:
            with database_to_write(source.db, source.dir) as target:
                outcome = import_spool(target, paths)
    except AuditorError as error:
        left = counted(len(spooled_files(source.dir)), "finding")
        raise Failure(f"{error}; the spool keeps {left} for another try") from None
    say(*(f"kept: {line}" for line in outcome.kept))
    click.echo(f"Delivered {counted(outcome.delivered, 'finding')}.")
    return 1 if outcome.kept else 0
