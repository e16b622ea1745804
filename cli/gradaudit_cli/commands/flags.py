"""Flags that several commands share."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from gradaudit.options import OptionError, Options
from gradaudit_cli.commands.values import UserPath, pages_address
from gradaudit_cli.errors import USAGE_STATUS, Failure
from gradaudit_cli.source import Source
from gradaudit_cli.store import folder_meant

RUNS_MEANT = "runs of this name, of a pattern such as 'sweep-*', or the one run NAME#ID"

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def dir_flag(help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return click.option(
        "--dir",
        metavar="PATH",
        envvar="GRADAUDIT_DIR",
        default=Options().dir,
        show_default=True,
        type=UserPath(),
        help=help,
    )


def ui_url_flag(help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return click.option(
        "--ui-url",
        metavar="URL",
        envvar="GRADAUDIT_UI_URL",
        default="",
        type=pages_address,
        help=help,
    )


def source_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--auditor`, `--db` and `--dir`, which the command receives as `source`."""

    @click.option(
        "--auditor",
        metavar="HOST:PORT",
        envvar="GRADAUDIT_AUDITOR",
        default="",
        help="Use this auditor, or one of a comma-separated list.",
    )
    @click.option(
        "--db",
        metavar="PATH|URL",
        envvar="GRADAUDIT_DB",
        default="",
        help="Use this SQLite file, store's folder or postgresql:// URL directly.",
    )
    @dir_flag("The job's --dir. Its store is used when neither of the above is given.")
    @functools.wraps(command)
    def with_source(*, auditor: str, db: str, dir: Path, **others: Any) -> Any:
        context = click.get_current_context()
        typed = {
            name
            for name in ("auditor", "db", "dir")
            if context.get_parameter_source(name) is ParameterSource.COMMANDLINE
        }
        if {"auditor", "db"} <= typed:
            raise Failure("give --auditor or --db, not both", USAGE_STATUS)
        if typed:  # What was typed outranks the environment.
            auditor, db = auditor if "auditor" in typed else "", db if "db" in typed else ""
        try:
            Options(auditor=auditor)
        except OptionError as error:
            raise Failure(str(error), USAGE_STATUS) from None
        db = "" if auditor else os.path.expanduser(db)
        return command(source=Source(dir=folder_meant(dir), auditor=auditor, db=db), **others)

    return with_source


def latest_of_flag(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--name`, which narrows `latest` in `source`. It goes below `source_flags`."""

    @click.option("--name", metavar="RUN", help=f"With `latest`, look only at {RUNS_MEANT}.")
    @functools.wraps(command)
    def with_name(*, source: Source, name: str | None, **others: Any) -> Any:
        return command(source=dataclasses.replace(source, name=name or ""), **others)

    return with_name
