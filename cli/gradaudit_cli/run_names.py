"""How people name runs: by a name, a pattern, or `NAME#ID` where several runs share a name."""

import difflib
from collections import defaultdict
from collections.abc import Iterable
from typing import TypedDict

from gradaudit_auditor.errors import NotFoundError
from gradaudit_auditor.queries import Document, Queries
from gradaudit_auditor.queries.interface import name_matches

LATEST = "latest"
_SHORT_ID = 8
_NEAREST = 3


class RunFilter(TypedDict, total=False):
    """Arguments of a query."""

    name: str
    name_pattern: str
    run_id: str


class NoSuchRunError(NotFoundError):
    """No run has this name, or several have the start of this id."""


def select_runs(queries: Queries, text: str | None) -> RunFilter:
    """What `--name` stands for. A run's exact name comes first, since it may look like either."""
    if not text:
        return {}
    if queries.runs(name=text, limit=1):
        return {"name": text}
    name, mark, id = text.rpartition("#")
    if mark and id:
        ids = [run["id"] for run in queries.runs(name=name) if run["id"].startswith(id)]
        if id in ids or len(ids) == 1:
            return {"run_id": id if id in ids else ids[0]}
        if ids:
            raise NoSuchRunError(f"{text!r} fits {len(ids)} runs: give more of the id")
    if queries.runs(name_pattern=text, limit=1):
        return {"name_pattern": text}
    if queries.runs(run_id=text, limit=1):
        return {"run_id": text}
    if text != text.strip() and text.strip():
        return select_runs(queries, text.strip())
    runs = queries.runs()
    names = [*(run["name"] for run in runs), *labels((r["name"], r["id"]) for r in runs).values()]
    raise NoSuchRunError(f"no run matches {text!r}; {_suggest(text, list(dict.fromkeys(names)))}")


def is_selected(run: Document, chosen: RunFilter) -> bool:
    exact = (chosen.get("name", run["name"]), chosen.get("run_id", run["id"]))
    return exact == (run["name"], run["id"]) and name_matches(
        run["name"], chosen.get("name_pattern")
    )


def newest_run(queries: Queries, text: str, *, rather_than: str = "") -> Document:
    """The newest run that `text` selects, or the one before it if that has the id `rather_than`."""
    chosen = select_runs(queries, None if text.strip().lower() == LATEST else text)
    if not (found := queries.runs(**chosen, limit=2 if rather_than else 1)):
        raise NotFoundError("there are no runs")
    return found[-1] if found[0]["id"] == rather_than else found[0]


def labels(runs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """For each pair of name and id, by id: the name, with the id if another of them has it too."""
    by_name = defaultdict(set)
    for name, id in runs:
        by_name[name].add(id)
    found = {}
    for name, ids in by_name.items():
        short = len({id[:_SHORT_ID] for id in ids}) == len(ids)
        for id in ids:
            found[id] = name if len(ids) == 1 else f"{name}#{id[:_SHORT_ID] if short else id}"
    return found


def _suggest(text: str, names: list[str]) -> str:
    """`names` are newest first."""
    if not names:
        return "there are no runs"
    wanted = text.lower().strip("*? ")
    plain = [name for name in names if "#" in text or "#" not in name] or names
    lowered = {name.lower(): name for name in reversed(plain)}
    close = [lowered[each] for each in difflib.get_close_matches(wanted, lowered, _NEAREST)]
    if nearest := list(dict.fromkeys([name for name in plain if wanted in name.lower()] + close)):
        return f"the nearest: {', '.join(nearest[:_NEAREST])}"
    return f"the newest: {', '.join(plain[:_NEAREST])}"
