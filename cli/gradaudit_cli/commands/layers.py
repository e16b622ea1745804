"""`gradaudit layers`."""

import click

from gradaudit_auditor.errors import NotFoundError
from gradaudit_cli.commands.flags import json_flag, print_json, source_flags
from gradaudit_cli.render.text import say
from gradaudit_cli.run_names import select_runs
from gradaudit_cli.source import Source

_LISTED = 20


@click.command(
    epilog="""\b
Examples:
  gradaudit layers latest
  gradaudit layers llama-8b --auditor auditor:7070 --json""",
)
@click.argument("run", metavar="RUN")
@source_flags
@json_flag
def layers(run: str, source: Source, as_json: bool) -> None:
    """Show each layer's history in a run, most unusual first. RUN may be `latest`."""
    with source.open() as queries:
        chosen = select_runs(queries, None if run == "latest" else run)
        if not (newest := queries.runs(**chosen, limit=1)):
            raise NotFoundError("there are no runs")
        found = queries.layers(newest[0]["id"])
    if as_json:
        print_json(found)
    elif not found:
        say(f"run {newest[0]['name']} has no history of its layers")
    else:
        from gradaudit_cli.render.layers import layer_lines

        click.echo("\n".join(layer_lines(found[:_LISTED])))
        if len(found) > _LISTED:
            say(f"{len(found) - _LISTED:,} more layers are in --json")
