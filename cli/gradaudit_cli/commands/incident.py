"""`gradaudit show`, `export`, `replay` and `keep`: the commands about one incident."""

import contextlib
import functools
import os
import shlex
from pathlib import Path

import click

from gradaudit.capsule.errors import CANNOT_REPLAY
from gradaudit.capsule.folder import CapsuleFolder
from gradaudit.capsule.integrity import damage_in
from gradaudit.options import parse_path
from gradaudit_auditor.errors import AuditorError
from gradaudit_cli.capsules import Found, find_capsule, replay_commands, replay_lines
from gradaudit_cli.commands.flags import json_flag, latest_of_flag, print_json, source_flags
from gradaudit_cli.commands.values import UserPath
from gradaudit_cli.errors import USAGE_STATUS, Failure
from gradaudit_cli.render.text import plain, say
from gradaudit_cli.run_names import LATEST
from gradaudit_cli.source import Source
from gradaudit_cli.ui import require_libraries

_PROSE_WIDTH = 100


@click.command(
    epilog="""\b
Examples:
  gradaudit show 7f3a9c21
  gradaudit show latest --json
  gradaudit show incident-7f3a9c21.zip""",
)
@click.argument("id", metavar="ID|FILE")
@source_flags
@latest_of_flag
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Also show the operands, the path to the parameters, and how many steps it touched.",
)
@json_flag
def show(id: str, source: Source, everything: bool, as_json: bool) -> None:
    """Explain an incident, and say what to do next.

    ID may be cut short. `latest` is the newest error of the run with the newest incident. FILE is
    one that `export` wrote.
    """
    from gradaudit_cli.export import holds_capsule, read_export

    file = _file_named(id, "export")
    incident = read_export(file) if file else source.incident(id)
    if as_json:
        print_json(incident)
        return
    from gradaudit_cli.render.explanation import explain
    from gradaudit_cli.render.terminal import console

    if file is None:
        offer = replay_lines(incident, source.dir, source.flags())
    else:
        offer = replay_commands(incident, shlex.quote(str(file))) if holds_capsule(file) else []
    output = console()
    width = min(output.width, _PROSE_WIDTH)
    target = shlex.quote(str(file)) if file else incident["id"] + source.flags()
    more = "" if everything else f"gradaudit show {target} --all"
    output.print(explain(incident, width, offer, more=more), soft_wrap=True)


@click.command(
    epilog="""\b
Examples:
  gradaudit export 7f3a9c21
  gradaudit export 7f3a9c21 --html
  gradaudit export 7f3a9c21 --tensors --output for-ana.zip""",
)
@click.argument("id")
@source_flags
@click.option(
    "--tensors",
    is_flag=True,
    help="Write a zip file that also holds the capsule: the batch, and perhaps the weights.",
)
@click.option("--html", is_flag=True, help="Write its page, as one file that needs no network.")
@click.option(
    "--output",
    "-o",
    metavar="FILE",
    type=UserPath(dir_okay=False),
    help="Where to write. Without it, incident-ID.txt, .zip or .html.",
)
def export(id: str, source: Source, tensors: bool, html: bool, output: Path | None) -> None:
    """Write an incident to one file, and print its name.

    A colleague can give that file to `show` and `replay`, with no auditor.
    """
    from gradaudit_cli.export import with_job_record, write_export, write_page

    if html and tensors:
        raise Failure("give --html or --tensors, not both: a page holds no capsule", USAGE_STATUS)
    incident = with_job_record(source.incident(id), source.dir)
    if html:
        require_libraries("--html")
        from gradaudit_cli.ui.pages.incident import standalone_page

        with source.open() as queries:
            click.echo(plain(write_page(incident, standalone_page(incident, queries), output)))
        return
    capsules = _to_pack(find_capsule(incident, source.dir)) if tensors else []
    click.echo(plain(write_export(incident, capsules, output, _PROSE_WIDTH)))


@click.command(
    epilog="""\b
Examples:
  gradaudit replay 7f3a9c21 -- python train.py --lr 3e-4
  gradaudit replay 7f3a9c21
  gradaudit replay latest --set pool.eps=1e-6
  gradaudit replay incident-7f3a9c21.zip --code ~/my-clone --pdb""",
)
@click.argument("target", metavar="ID|CAPSULE|ZIP")
@click.argument("command", metavar="[-- COMMAND]", nargs=-1, type=click.UNPROCESSED)
@source_flags
@click.option(
    "--code",
    metavar="DIR",
    type=UserPath(readable=False),
    help="Run the code in this folder. Without it, the current folder's if the script is there,"
    " else that of your own job.",
)
@click.option(
    "--set",
    "settings",
    metavar="NAME=VALUE",
    multiple=True,
    help="Try another value of a module's attribute, as in pool.eps=1e-6. May be repeated.",
)
@click.option("--pdb", is_flag=True, help="Stop in the debugger at the operation.")
def replay(
    target: str,
    command: tuple[str, ...],
    source: Source,
    code: Path | None,
    settings: tuple[str, ...],
    pdb: bool,
) -> int:
    """Run the faulty step again, with your code as it is now.

    With COMMAND, your own script takes it as its first step, so an edit anywhere counts. Without,
    the model is rebuilt in one process, which needs no data and no cluster. Exits 0 when the fault
    is reproduced, 3 when it is gone, and 4 when it cannot replay, or cannot judge an edit.
    """
    from gradaudit_cli.export import capsule_in

    if command and (code or settings or pdb):
        raise Failure(
            "--code, --set and --pdb are for a replay without a command: with one, edit the script"
            " or its arguments",
            USAGE_STATUS,
        )
    overrides = dict(map(_name_and_value, settings))
    with contextlib.ExitStack() as stack:
        try:
            if file := _file_named(target, "capsule"):
                capsule = stack.enter_context(capsule_in(file))
            else:
                capsule = _capsule_of(target, source).path
            if command:
                from gradaudit_cli.confirming import replay_in_command

                records = CapsuleFolder.holding(capsule) or CapsuleFolder(source.dir)
                status, message = replay_in_command(capsule, command, records)[:2]
            else:
                from gradaudit.capsule.replay import replay_capsule
        except (AuditorError, Failure, OSError) as error:
            raise Failure(str(error), CANNOT_REPLAY) from None
        except ImportError as error:
            raise Failure(f"a replay needs torch: {error}", CANNOT_REPLAY) from None
        if not command:
            other_form = functools.partial(_with_command, target, file, source)
            status, message = replay_capsule(
                capsule, debug=pdb, code=code, overrides=overrides, other_form=other_form
            )
    if file and capsule != file:
        message = message.replace(str(capsule), f"the capsule in {file}")
    click.echo("\n".join(map(plain, message.splitlines())))
    return status


def _with_command(target: str, file: Path | None, source: Source) -> str:
    from gradaudit_cli.export import read_export, with_job_record

    job = {}
    with contextlib.suppress(AuditorError, Failure):  # A bare capsule does not say.
        job = (read_export(file) if file else with_job_record(source.incident(target), source.dir))[
            "job"
        ]
    named = shlex.quote(target) + ("" if file else source.flags())
    return f"gradaudit replay {named} -- {job.get('command') or 'COMMAND'}"


@click.command(
    epilog="""\b
Examples:
  gradaudit keep latest
  gradaudit keep 7f3a9c21 --release""",
)
@click.argument("target", metavar="ID|CAPSULE")
@source_flags
@latest_of_flag
@click.option("--release", is_flag=True, help="Let it be removed again.")
def keep(target: str, source: Source, release: bool) -> None:
    """Keep an incident's capsule from later jobs and from `clean`."""
    if file := _file_named(target, "capsule"):
        if (folder := CapsuleFolder.holding(file)) is None:
            raise Failure(f"{file} is not in a folder of capsules, so gradaudit never removes it")
        found = Found(folder, file)
    else:
        found = _capsule_of(target, source)
    found.folder.keep(found.path.stem, not release)
    click.echo(plain(f"{'Released' if release else 'Keeping'} {found.path}"))


def _file_named(target: str, what: str) -> Path | None:
    """None for what can be an incident's id."""
    path = parse_path(target)
    if target.strip().lower() != LATEST and os.path.isfile(path):
        return path
    if any(mark in target for mark in "./"):
        raise Failure(f"there is no {what} at {target}")
    return None


def _capsule_of(id: str, source: Source) -> Found:
    found = find_capsule(source.incident(id), source.dir)
    if found.remark:
        say(found.remark)
    return found


def _to_pack(found: Found) -> list[Path]:
    """A damaged capsule is packed all the same, since it may be the only one."""
    warnings, capsules = [found.remark], [found.path, *found.shards]
    if found.lender is not None and found.lender.is_file():
        capsules.append(found.lender)
        warnings.append(
            f"adding {found.lender.name}, which holds the frozen weights and its own batch"
        )
    elif found.lender is not None:
        warnings.append(f"warning: the frozen weights were in {found.lender}, which is gone")
    for path in capsules:
        if damage := damage_in(path):
            warnings.append(
                f"warning: the capsule {path} is damaged, and will not replay: {damage}"
            )
    say(*filter(None, warnings))
    return capsules


def _name_and_value(setting: str) -> tuple[str, str]:
    name, equals, value = setting.partition("=")
    if not name.strip() or not equals:
        raise Failure(f"--set takes NAME=VALUE, as in pool.eps=1e-6, not {setting!r}", USAGE_STATUS)
    return name.strip(), value
