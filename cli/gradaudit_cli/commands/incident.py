"""`gradaudit show`, `export` and `replay`: the commands about one incident."""

import os
from pathlib import Path

import click

from gradaudit_auditor.errors import AuditorError
from gradaudit_cli.commands.flags import json_flag, latest_of_flag, print_json, source_flags
from gradaudit_cli.errors import Failure
from gradaudit_cli.render.text import plain
from gradaudit_cli.source import LATEST, Source

CANNOT_REPLAY_STATUS = 4
_PROSE_WIDTH = 100


@click.command(
    epilog="""\b
Examples:
  gradaudit show 7f3a9c21
  gradaudit show latest --json""",
)
@click.argument("id")
@source_flags
@latest_of_flag
@json_flag
def show(id: str, source: Source, as_json: bool) -> None:
    """Explain an incident, and say what to do next.

    ID may be cut short. `latest` is the newest error of the run with the newest incident.
    """
    incident = source.incident(id)
    if as_json:
        print_json(incident)
        return
    from gradaudit_cli.render.explanation import explain
    from gradaudit_cli.render.terminal import console

    output = console()
    output.print(explain(incident, min(output.width, _PROSE_WIDTH), source.flags()), soft_wrap=True)


@click.command(
    epilog="""\b
Examples:
  gradaudit export 7f3a9c21
  gradaudit export 7f3a9c21 --tensors --output for-ana.zip""",
)
@click.argument("id")
@source_flags
@click.option(
    "--tensors",
    is_flag=True,
    help="Write a zip file that also holds the capsule: the batch, and perhaps the weights.",
)
@click.option(
    "--output",
    "-o",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where to write. Without it, incident-ID.txt or incident-ID.zip.",
)
def export(id: str, source: Source, tensors: bool, output: Path | None) -> None:
    """Write an incident to one file, and print its name.

    A colleague can read it with no auditor.
    """
    from gradaudit_cli.export import find_capsule, write_export

    incident = source.incident(id)
    capsule = find_capsule(incident, source.dir) if tensors else None
    click.echo(plain(write_export(incident, capsule, output, _PROSE_WIDTH)))


@click.command(
    epilog="""\b
Examples:
  gradaudit replay 7f3a9c21
  gradaudit replay .gradaudit/capsules/NAME --pdb""",
)
@click.argument("target", metavar="ID|CAPSULE")
@source_flags
@click.option("--pdb", is_flag=True, help="Stop in the debugger at the operation.")
def replay(target: str, source: Source, pdb: bool) -> int:
    """Run the faulty step again, with the model's current code.

    It needs one process and no cluster. Exits 0 when the fault is reproduced, 3 when it is gone,
    and 4 when it cannot replay.
    """
    from gradaudit_cli.export import find_capsule

    try:
        if target != LATEST and os.path.isfile(target):
            capsule = Path(target)
        elif not target.isalnum():
            raise Failure(f"there is no capsule at {target}")
        else:
            capsule = find_capsule(source.incident(target), source.dir)
        from gradaudit.capsule.replay import replay_capsule
    except (AuditorError, Failure, OSError) as error:
        raise Failure(str(error), CANNOT_REPLAY_STATUS) from None
    except ImportError as error:
        raise Failure(f"a replay needs torch: {error}", CANNOT_REPLAY_STATUS) from None
    result = replay_capsule(capsule, debug=pdb)
    click.echo("\n".join(map(plain, result.message.splitlines())))
    return result.status
