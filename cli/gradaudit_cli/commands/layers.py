"""`gradaudit layers`."""

import json
from pathlib import Path

import click

from gradaudit_auditor.queries import Document, Queries
from gradaudit_cli.commands.flags import json_flag, print_json, source_flags
from gradaudit_cli.commands.values import UserPath
from gradaudit_cli.errors import Failure
from gradaudit_cli.render.text import plain, say
from gradaudit_cli.run_names import newest_run
from gradaudit_cli.source import Source
from gradaudit_cli.tensorboard_events import EventFile, check_folder

_LISTED = 20


@click.command(
    epilog="""\b
Examples:
  gradaudit layers latest
  gradaudit layers llama-8b --auditor auditor:7070 --json""",
)
@click.argument("run", metavar="RUN")
@source_flags
@click.option(
    "--tensorboard",
    metavar="DIR",
    type=UserPath(file_okay=False),
    help="Write the history and its incidents there as an event file, and print the file's name.",
)
@json_flag
def layers(run: str, source: Source, tensorboard: Path | None, as_json: bool) -> None:
    """Show each layer's history in a run, most unusual first. RUN may be `latest`."""
    with source.open() as queries:
        newest = newest_run(queries, run)
        if tensorboard:
            _write_events(queries, newest, tensorboard, as_json)
            return
        found = queries.layers(newest["id"])
        several = len({layer["model"] for layer in found}) > 1
        models = {each["model"]: each for each in queries.history(newest["id"])} if several else {}
    for layer in found:
        layer["trial"] = models[layer["model"]]["trial"] if layer["model"] in models else None
    if as_json:
        print_json(found)
    elif not found:
        say(f"run {newest['name']} has no history of its layers")
    else:
        from gradaudit_cli.render.layers import layer_lines

        click.echo("\n".join(layer_lines(found[:_LISTED], list(models.values()))))
        if len(found) > _LISTED:
            say(f"{len(found) - _LISTED:,} more layers are in --json")


def _write_events(queries: Queries, run: Document, folder: Path, as_json: bool) -> None:
    check_folder(folder)
    file = EventFile(folder)
    file.add(queries.history(run["id"]), queries.all_incidents(run_id=run["id"]), final=True)
    if not file.path.exists():
        raise Failure(f"run {run['name']} has no history and no incidents")
    click.echo(json.dumps(str(file.path)) if as_json else plain(file.path))
