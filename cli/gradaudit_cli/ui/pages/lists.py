"""The first page, with the runs and the suspect hosts, and the list of incidents."""

import contextlib
import glob

from gradaudit.options import parse_word
from gradaudit_auditor.errors import BadRequestError
from gradaudit_auditor.queries import Document, Queries
from gradaudit_auditor.queries import Page as Found
from gradaudit_auditor.queries.interface import MAX_LIMIT
from gradaudit_cli.render.tables import Listing
from gradaudit_cli.run_names import NoSuchRunError, RunFilter, is_selected, select_runs
from gradaudit_cli.ui.pages.timeline import gravest, newest_and_errors
from gradaudit_cli.ui.visit import Page, Visit
from gradaudit_protos.kinds import KINDS

_RUNS, _HOSTS, _INCIDENTS = 100, 20, 50
# Of the sick runs, so many are shown with an incident, found among their newest few and errors.
_EXPLAINED, _SEARCHED = 12, 10
# The store cuts a pattern at 256 characters, and each letter takes four.
_LONGEST_CASELESS = 60
_FILTERS = {
    "": "All runs",
    "running": "Running",
    "errors": "With errors",
    "warnings": "With warnings",
    "unknown": "Outcome unknown",
}


def runs_page(visit: Visit) -> Page:
    queries, only = visit.queries, visit.text("only")
    if only not in _FILTERS:
        raise BadRequestError(f"`only` takes one of {', '.join(filter(None, _FILTERS))}")
    chosen = _filter(queries, visit.text("name"))
    running = [run for run in queries.running() if is_selected(run, chosen)]
    if only == "running":
        runs, searched = running, len(running)
    else:
        runs = queries.runs(**chosen, limit=MAX_LIMIT if only else _RUNS + 1)
        searched = len(runs)
        runs = [run for run in runs if not only or run[only]]
    sick = Listing.of("runs", sorted(filter(_is_sick, running), key=_urgency))
    hosts = queries.hosts()
    values = {
        "name": visit.text("name"),
        "only": only,
        "filters": _FILTERS,
        "running": len(running),
        "sick": [
            (run, _incident_of(run, queries) if at < _EXPLAINED else None)
            for at, run in enumerate(sick.documents)
        ],
        "is_seen_to": _is_seen_to,
        "runs": Listing.of("runs", runs[:_RUNS]),
        "more_runs": len(runs) > _RUNS or searched >= MAX_LIMIT,
        "hosts": Listing.of("hosts", hosts[:_HOSTS]),
        "more_hosts": max(0, len(hosts) - _HOSTS),
    }
    return Page("runs.html", "Runs", values)


def incidents_page(visit: Visit) -> Page:
    run, kind, problem = visit.exact("run"), parse_word(visit.text("kind"), KINDS), ""
    if kind and kind not in KINDS:
        raise BadRequestError(f"`kind` takes one of {', '.join(KINDS)}, not {kind[:40]!r}")
    try:
        chosen = select_runs(visit.queries, run if visit.text("run") else None)
    except NoSuchRunError as error:
        found, problem = Found([]), str(error)
    else:
        page = visit.text("page")
        found = visit.queries.incidents(**chosen, kind=kind, limit=_INCIDENTS, page=page)
    values = {
        "chosen": {"run": run or None, "kind": kind or None},
        "problem": problem,
        "kinds": KINDS,
        "incidents": Listing.of("incidents", found.incidents),
        "next_page": found.next_page,
    }
    return Page("incidents.html", "Incidents", values)


def _filter(queries: Queries, text: str) -> RunFilter:
    """A part of a name in either case. If no name has it, whatever `--name` takes."""

    def either(letter: str) -> str:
        cased = len(text) <= _LONGEST_CASELESS and letter.lower() != letter.upper()
        return f"[{letter}{letter.swapcase()[0]}]" if cased else glob.escape(letter)

    if not text:
        return {}
    part: RunFilter = {"name_pattern": f"*{''.join(map(either, text))}*"}
    with contextlib.suppress(NoSuchRunError):
        return part if queries.runs(**part, limit=1) else select_runs(queries, text)
    return part


def _is_sick(run: Document) -> bool:
    return bool(run["errors"] or run["warnings"] or run["poisoned"] or run["near_limit"])


def _is_seen_to(run: Document) -> bool:
    """A coming overflow is no incident, so nobody can acknowledge it."""
    return bool(run["acknowledged"] >= run["errors"] + run["warnings"] and not run["near_limit"])


def _urgency(run: Document) -> tuple[bool, bool, bool]:
    return _is_seen_to(run), not run["poisoned"], not run["errors"]


def _incident_of(run: Document, queries: Queries) -> Document | None:
    return gravest(run, newest_and_errors(run, queries, _SEARCHED))
