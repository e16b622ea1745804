"""`gradaudit clean`."""

import difflib
import math
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gradaudit_cli.commands.flags import dir_flag, json_flag, print_json
from gradaudit_cli.commands.values import parse_since
from gradaudit_cli.errors import USAGE_STATUS, Failure
from gradaudit_cli.render.text import counted, plain, say, size_of
from gradaudit_cli.store import folder_meant

if TYPE_CHECKING:
    from gradaudit_cli.cleaning.inventory import Inventory, StoredRun

_SHORTEST_ID = 6


@click.command(
    epilog="""\b
Examples:
  gradaudit clean
  gradaudit clean --run 'sweep-*'
  gradaudit clean --older-than 2w --capsules""",
)
@dir_flag("The job's --dir.")
@click.option(
    "--run",
    "--name",
    "names",
    metavar="RUN",
    multiple=True,
    help="Free the runs of this name, pattern, id or NAME#ID. May be repeated.",
)
@click.option(
    "--older-than",
    metavar="WHEN",
    help="Free the runs that last reported before this age or time, such as 7d.",
)
@click.option("--all", "everything", is_flag=True, help="Free every run.")
@click.option("--capsules", is_flag=True, help="Free only capsules, and leave the incidents.")
@click.option("--dry-run", is_flag=True, help="Say what would go, and remove nothing.")
@json_flag
def clean(
    dir: Path,
    names: tuple[str, ...],
    older_than: str | None,
    everything: bool,
    capsules: bool,
    dry_run: bool,
    as_json: bool,
) -> int:
    """Show what is stored under --dir, and free it by run or age.

    With no --run, --older-than or --all, it removes nothing. A job that is running stays, and so
    does a kept capsule with its run's incidents.
    """
    from gradaudit_cli.cleaning.freeing import carry_out, plan_for
    from gradaudit_cli.cleaning.inventory import sizes_under, take_inventory

    before = math.inf if older_than is None else parse_since(older_than, "--older-than")
    told = bool(names) or everything or older_than is not None
    if everything and (names or older_than):
        raise Failure("give --all, or --run and --older-than, not both", USAGE_STATUS)
    if capsules and not told:
        raise Failure("say whose capsules to free: add --run, --older-than or --all", USAGE_STATUS)
    folder = folder_meant(dir)
    inventory, sizes = take_inventory(folder), sizes_under(folder)
    say(*inventory.problems)
    if not told:
        _show(inventory, sizes, as_json)
        return 0
    chosen = {run.id: run for name in names for run in _named(inventory, name)} or inventory.runs
    plan = plan_for(inventory, list(chosen.values()), before, capsules_only=capsules)
    failures = [] if dry_run else carry_out(plan, folder)
    freed = sum(each.size for each in plan.capsules)
    if not dry_run:
        freed = max(0, sum(sizes.values()) - sum(sizes_under(folder).values()))
    say(*(f"left alone: {line}" for line in plan.left), *failures)
    runs = [run for run in plan.runs if run.id]
    if as_json:
        paths = [str(each.path) for each in plan.capsules]
        print_json({"runs": [run.document() for run in runs], "capsules": paths, "bytes": freed})
    elif not runs and not plan.capsules:
        click.echo("Nothing to free.")
    else:
        what = f"{counted(len(runs), 'run')} and {counted(len(plan.capsules), 'capsule')}"
        if undelivered := sum(len(run.spooled) for run in runs):
            what += f", with {counted(undelivered, 'undelivered finding')}"
        verb = "Would free" if dry_run else "Freed" if not failures else "Tried to free"
        lines = [f"{verb} {what}: {size_of(freed)}.", *(f"  {run.name or run.id}" for run in runs)]
        click.echo("\n".join(map(plain, lines)))
    return 1 if failures else 0


def _show(inventory: "Inventory", sizes: dict[str, int], as_json: bool) -> None:
    documents = [run.document() for run in inventory.newest_first()]
    if as_json:
        print_json(documents)
        return
    from gradaudit_cli.render.tables import print_table

    print_table("stored", documents)
    if documents:
        parts = ", ".join(f"{name} {size_of(size)}" for name, size in sizes.items())
        click.echo(plain(f"{inventory.folder} holds {size_of(sum(sizes.values()))}: {parts}."))
        click.echo("To free some, add --run RUN, --older-than 7d or --all.")


def _named(inventory: "Inventory", name: str) -> "list[StoredRun]":
    """A name is taken as written before it is taken as a pattern, or as the start of an id."""
    runs, name = [run for run in inventory.newest_first() if run.id], name.strip()
    named, _, id = name.rpartition("#")
    by_id = [run for run in runs if run.id.startswith(id) and named in ("", run.name)]
    by_id *= len(id) >= (1 if named else _SHORTEST_ID)
    found = (
        [run for run in runs if name and name in (run.name, run.id)]
        or [run for run in runs if name and fnmatchcase(run.name, name)]
        or (by_id if len(by_id) == 1 else [])
    )
    if not found:
        nearest = difflib.get_close_matches(name, {run.name for run in runs})
        hint = f"; the nearest: {', '.join(nearest)}" if nearest else ""
        raise Failure(f"no run in {inventory.folder} is named {name!r}{hint}")
    return found
