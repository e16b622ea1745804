"""Runs, incidents and hosts as tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import PurePath

from rich.table import Table
from rich.text import Text

from gradaudit_auditor.queries import Document
from gradaudit_cli.render.brief import diverged_by
from gradaudit_cli.render.terminal import SEVERITY_STYLES, console
from gradaudit_cli.render.text import listed, plain, ranges, say, size_of
from gradaudit_cli.render.trials import short_trial_name
from gradaudit_cli.run_names import labels

_STYLES = SEVERITY_STYLES | {
    "running": "green",
    "failed": "red",
    "stopped": "red",
    "lost": "yellow",
    "unknown": "yellow",
    "poisoned": "bold red",
}
# The room that the last column gets before the ones that can be spared are left out.
_LAST_COLUMN_WIDTH = 24
_GAP = 2


@dataclass(frozen=True, slots=True)
class Column:
    heading: str
    cell: Callable[[Document], object]
    styled: bool = False
    # On a narrow terminal, columns are left out from the highest number down. 0 always stays.
    spare: int = 0
    # The column is left out unless this holds for some row.
    matters: Callable[[Document], object] = lambda document: True

    def text(self, document: Document) -> str:
        value = self.cell(document)
        return "-" if value in (None, "") else plain(value)


def _has_peers(document: Document) -> bool:
    return bool(document["world_size"] != 1)


def _site(incident: Document) -> str | None:
    site = diverged_by(incident) or incident["cause"]["site"]
    return f"{PurePath(site['file']).name}:{site['line']}" if site else None


def _step(document: Document) -> str | None:
    """The script's own number comes first, and the attempt's follows if it differs."""
    step, global_step = document["step"], document["global_step"]
    if global_step in (None, step):
        return None if step is None else str(step)
    return f"{global_step}" + ("" if step is None else f" ({step})")


def _weights(document: Document) -> str | None:
    if not (poisoned := document["poisoned"]):
        return None
    step = poisoned["step"] if poisoned["global_step"] is None else poisoned["global_step"]
    return "poisoned" if step is None else f"poisoned at {step}"


def _near_limit(run: Document) -> str | None:
    return next((each["module"] or "(root)" for each in run["near_limit"]), None)


def _outcome(run: Document) -> str | None:
    return "unknown" if run["unknown"] else "known" if run["complete"] else None


def _trial(incident: Document) -> str | None:
    return short_trial_name(incident["model"], incident["trial"]) if incident["trial"] else None


def _repeated(incident: Document) -> str | None:
    return incident["repeat_of"]["incident"] if incident["repeat_of"] else None


def _acknowledger(incident: Document) -> str | None:
    return f"by {incident['acknowledged']['by']}" if incident["acknowledged"] else None


def _restarted(incident: Document) -> bool:
    return bool((incident["attempt_number"] or 1) > 1)


def _devices(host: Document) -> str:
    return listed([f"{device['device']} ({device['faults']})" for device in host["devices"]])


_TABLES = {
    "runs": (
        "No runs.",
        [
            Column("NAME", lambda run: run["name"]),
            Column("STATE", lambda run: run["state"], styled=True),
            Column("RANKS", lambda run: f"{run['ranks']}/{run['world_size']}", matters=_has_peers),
            Column("STEP", _step),
            Column("ATTEMPTS", lambda run: run["attempts"], spare=3),
            Column("ERRORS", lambda run: run["errors"]),
            Column("WARNINGS", lambda run: run["warnings"], spare=1),
            Column(
                "SKIPPED", lambda run: run["skipped_steps"], matters=itemgetter("skipped_steps")
            ),
            Column("OUTCOME", _outcome, styled=True, matters=itemgetter("unknown")),
            Column("WEIGHTS", _weights, styled=True, matters=_weights),
            Column("NEAR LIMIT", _near_limit, matters=itemgetter("near_limit")),
            Column("STARTED", lambda run: run["started"], spare=4),
            Column("UPDATED", lambda run: run["updated"], spare=2),
        ],
    ),
    "incidents": (
        "No incidents.",
        [
            Column("ID", lambda incident: incident["id"]),
            Column("TIME", lambda incident: incident["time"], spare=3),
            Column("RUN", lambda incident: incident["run"], spare=1),
            Column("ATTEMPT", itemgetter("attempt_number"), spare=1, matters=_restarted),
            Column("REPEATS", _repeated, spare=4, matters=_repeated),
            Column("SEVERITY", lambda incident: incident["severity"], styled=True),
            Column("KIND", lambda incident: incident["kind"]),
            Column("MODEL", _trial, matters=_trial),
            Column("STEP", _step),
            Column("RANKS", lambda incident: ranges(incident["origin_ranks"]), matters=_has_peers),
            Column("ACKNOWLEDGED", _acknowledger, spare=4, matters=_acknowledger),
            Column("LINE", _site, spare=2),
            Column("SUMMARY", lambda incident: incident["summary"]),
        ],
    ),
    "stored": (
        "Nothing is stored.",
        [
            Column("RUN", lambda run: run["name"] or "(unknown)"),
            Column("ID", lambda run: (run["id"] or "")[:8], spare=1),
            Column("UPDATED", lambda run: "running" if run["running"] else run["updated"]),
            Column("INCIDENTS", lambda run: run["incidents"]),
            Column(
                "UNDELIVERED", lambda run: run["undelivered"], matters=itemgetter("undelivered")
            ),
            Column("CAPSULES", lambda run: run["capsules"]),
            Column("KEPT", lambda run: run["kept"], matters=itemgetter("kept")),
            Column("SIZE", lambda run: size_of(run["capsule_bytes"])),
        ],
    ),
    "hosts": (
        "No host is suspect: there is no fault that a replay did not reproduce.",
        [
            Column("HOST", lambda host: host["host"]),
            Column("FAULTS", lambda host: host["faults"]),
            Column("RUNS", lambda host: host["runs"]),
            Column("LATEST", lambda host: host["last_time"], spare=2),
            Column("INCIDENT", lambda host: next(iter(host["incidents"]), None), spare=1),
            Column("DEVICES", _devices),
        ],
    ),
}


@dataclass(frozen=True, slots=True)
class Listing:
    """What a table says, for the terminal and for the pages."""

    when_empty: str
    columns: list[Column]
    documents: Sequence[Document]

    @classmethod
    def of(cls, what: str, documents: Sequence[Document]) -> "Listing":
        """`what` is `runs`, `incidents`, `hosts` or `stored`."""
        when_empty, columns = _TABLES[what]
        columns = [column for column in columns if any(map(column.matters, documents))]
        return cls(when_empty, columns, _tell_twins_apart(what, documents))


def why_unknown(run: Document) -> str:
    reasons = "; ".join(dict.fromkeys(entry["summary"] for entry in run["unknown"]))
    return reasons and f"the outcome of {run['name']} is unknown: {reasons}"


def heads_for_limit(near: Document) -> str:
    """Of an entry in a run's `near_limit`."""
    return (
        f"{near['module'] or 'the root module'} heads for the limit of {near['dtype']}: its"
        f" {near['measure']} reached {near['value'] or 0:.3g} in step {near['step']:,}, which"
        f" leaves about {near['steps_left']:,} steps at this pace"
    )


def print_table(what: str, documents: Sequence[Document]) -> None:
    listing, output = Listing.of(what, documents), console()
    if not documents:
        output.print(listing.when_empty)
        return
    columns, documents = listing.columns, listing.documents
    cells = {column: [_cell(column, document) for document in documents] for column in columns}
    while _least_width(cells) > output.width and any(column.spare for column in cells):
        del cells[max(cells, key=lambda column: column.spare)]
    table = Table(box=None, pad_edge=False, header_style="bold")
    fits = _least_width(cells) <= output.width
    for column in cells:
        table.add_column(
            column.heading, no_wrap=fits and column is not columns[-1], overflow="fold"
        )
    for row in zip(*cells.values(), strict=True):
        table.add_row(*row)
    output.print(table)
    for run in documents if what == "runs" else ():
        nearest = (f"in {run['name']}, {heads_for_limit(each)}" for each in run["near_limit"][:1])
        say(*filter(None, (why_unknown(run), *nearest)))


def _tell_twins_apart(what: str, documents: Sequence[Document]) -> Sequence[Document]:
    """Runs that share a name are shown as `NAME#ID`, which `--name` takes."""
    if what not in ("runs", "incidents"):
        return documents
    name, id = ("name", "id") if what == "runs" else ("run", "run_id")
    shown = labels((each[name], each[id]) for each in documents)
    return [each | {name: shown[each[id]]} for each in documents]


def _cell(column: Column, document: Document) -> Text:
    text = column.text(document)
    return Text(text, _STYLES.get(text.partition(" ")[0], "") if column.styled else "")


def _least_width(cells: dict[Column, list[Text]]) -> int:
    *widths, last = [
        max(len(column.heading), *(cell.cell_len for cell in texts))
        for column, texts in cells.items()
    ]
    return sum(widths) + _GAP * len(widths) + min(last, _LAST_COLUMN_WIDTH)
