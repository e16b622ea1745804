"""`gradaudit runs`, `incidents` and `hosts`."""

import json
import time
from collections.abc import Iterator
from typing import Any

import click

from gradaudit_auditor.errors import AuditorError
from gradaudit_auditor.queries import Document, Page, Queries
from gradaudit_auditor.queries.interface import DEFAULT_LIMIT, MAX_LIMIT
from gradaudit_cli.commands.flags import RUNS_MEANT, json_flag, print_json, source_flags
from gradaudit_cli.commands.values import one_of, parse_since
from gradaudit_cli.errors import Failure
from gradaudit_cli.render.brief import brief
from gradaudit_cli.render.text import plain, say
from gradaudit_cli.run_names import NoSuchRunError, RunFilter, select_runs
from gradaudit_cli.source import Source
from gradaudit_protos.kinds import KINDS

_FOLLOW_SECONDS = 1.0
_DIAGNOSIS_SECONDS = 60.0


@click.command(
    epilog="""\b
Examples:
  gradaudit runs
  gradaudit runs --name 'sweep-*'
  gradaudit runs --auditor auditor:7070 --json""",
)
@source_flags
@click.option("--name", metavar="RUN", help=f"Only {RUNS_MEANT}.")
@click.option(
    "--limit",
    metavar="N",
    type=click.IntRange(1, MAX_LIMIT),
    default=DEFAULT_LIMIT,
    show_default=True,
    help=f"List at most this many, up to {MAX_LIMIT:,}.",
)
@json_flag
def runs(source: Source, name: str | None, limit: int, as_json: bool) -> None:
    """List runs, newest first."""
    with source.open() as queries:
        if (chosen := _select(queries, name, as_json, source)) is None:
            return
        found = queries.runs(**chosen, limit=limit)
    _print("runs", found, as_json, source)


@click.command(
    epilog="""\b
Examples:
  gradaudit incidents
  gradaudit incidents --kind nonfinite --since 2h
  gradaudit incidents --auditor auditor:7070 --name llama-8b --follow""",
)
@source_flags
@click.option("--name", metavar="RUN", help=f"Only those of {RUNS_MEANT}.")
@click.option("--kind", metavar="KIND", help="Only this kind.")
@click.option(
    "--since",
    metavar="WHEN",
    help="An age such as 90s, 30min, 2 hours or 7d, or an ISO 8601 time, which is UTC by default.",
)
@click.option(
    "--limit",
    metavar="N",
    type=click.IntRange(min=0),
    default=DEFAULT_LIMIT,
    show_default=True,
    help="List at most this many. 0 lists all.",
)
@click.option("--page", metavar="TOKEN", help="Go on where an earlier listing stopped.")
@click.option(
    "--follow",
    "-f",
    is_flag=True,
    help="List the oldest first, then each new one. With --json, one object a line.",
)
@json_flag
def incidents(
    source: Source,
    name: str | None,
    kind: str | None,
    since: str | None,
    limit: int,
    page: str | None,
    follow: bool,
    as_json: bool,
) -> None:
    """List incidents, newest first."""
    filters: dict[str, Any] = {
        "kind": one_of(KINDS, "--kind", kind) if kind else None,
        "since": parse_since(since) if since else None,
    }
    if follow:
        _follow(source, filters | _select_for_ever(source, name), limit, as_json)
        return
    with source.open() as queries:
        if (chosen := _select(queries, name, as_json, source)) is None:
            return
        found = _fetch(queries, filters | chosen, limit, page)
    _print("incidents", found.incidents, as_json, source)
    if found.next_page:
        say(f"there are more; add --page {found.next_page}")


@click.command(
    epilog="""\b
Examples:
  gradaudit hosts --auditor auditor:7070""",
)
@source_flags
@json_flag
def hosts(source: Source, as_json: bool) -> None:
    """List suspect hosts, worst first.

    They are ranked by the faults born on them that a replay did not reproduce.
    """
    with source.open() as queries:
        found = queries.hosts()
    _print("hosts", found, as_json, source)


def _select(queries: Queries, name: str | None, as_json: bool, source: Source) -> RunFilter | None:
    """A name that matches nothing is no failure: programs ask whether a run has begun."""
    try:
        return select_runs(queries, name)
    except NoSuchRunError as error:
        say(str(error), *source.gaps())
        if as_json:
            print_json([])
        return None


def _select_for_ever(source: Source, name: str | None) -> RunFilter:
    with source.open() as queries:
        try:
            return select_runs(queries, name)
        except NoSuchRunError as error:
            say(f"{error}; waiting for one")
            return {"name_pattern": name or ""}


def _print(what: str, documents: list[Document], as_json: bool, source: Source) -> None:
    say(*(gaps := source.gaps()))
    if source.damaged and not documents:
        raise Failure(f"there are no {what} in the rest of the store")
    if as_json:
        print_json(documents)
    elif gaps and not documents:
        click.echo(f"The store has no {what} so far.")
    else:
        from gradaudit_cli.render.tables import print_table

        print_table(what, documents)


def _fetch(queries: Queries, filters: dict[str, Any], limit: int, page: str | None) -> Page:
    found: list[Document] = []
    while True:
        wanted = min(limit - len(found), MAX_LIMIT) if limit else MAX_LIMIT
        answer = queries.incidents(**filters, limit=wanted, page=page)
        found += answer.incidents
        page = answer.next_page
        if page is None or 0 < limit <= len(found):
            return Page(found, page)


def _follow(source: Source, filters: dict[str, Any], limit: int, as_json: bool) -> None:
    seen: set[str] = set()
    first_seen: dict[str, float] = {}
    for poll, recent in enumerate(_polls(source, filters, limit)):
        if poll == 0 and limit:
            seen.update(incident["id"] for incident in recent[limit:])
        for incident in reversed(recent):
            if incident["id"] in seen:
                continue
            if incident["diagnosing"]:
                now = time.monotonic()
                if now - first_seen.setdefault(incident["id"], now) < _DIAGNOSIS_SECONDS:
                    continue
            seen.add(incident["id"])
            headline, *details = brief(incident, source.flags())
            lines = [f"{incident['time']} {incident['run']} {headline}", *details]
            click.echo(json.dumps(incident) if as_json else "\n".join(map(plain, lines)))


def _polls(source: Source, filters: dict[str, Any], limit: int) -> Iterator[list[Document]]:
    """A late report may carry an early time, so each poll looks a whole page back."""
    with source.open() as queries:
        say(*source.gaps())
        yield _fetch(queries, filters, limit and max(limit, MAX_LIMIT), None).incidents
    away = False
    while True:
        time.sleep(_FOLLOW_SECONDS)
        try:
            # Opened afresh, since another node may have added its file to the store.
            with source.afresh().open() as queries:
                recent = queries.incidents(**filters, limit=MAX_LIMIT).incidents
        except AuditorError as error:
            if not away:
                say(f"{error}; still trying")
            away = True
        else:
            away = False
            yield recent
