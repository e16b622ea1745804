"""A run's ranks as a grid, in which one odd rank among thousands has a cell's whole colour."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from gradaudit_auditor.queries import Document
from gradaudit_cli.render.text import numbered

_MOST_CELLS = 512
_LISTED = 12
# A gradient this many times larger or smaller than the peers' is pointed out.
_ODD_RATIO = 3.0
# A cell has the first of these that any of its ranks has.
_STYLES = ("error", "absent", "warning", "apart", "usual")


@dataclass(frozen=True, slots=True)
class Rank:
    number: int
    host: str | None
    device: str | None
    state: str
    step: int | None
    norm_ratio: float | None
    # The gravest incident that was born on it.
    incident: Document | None
    style: str


@dataclass(frozen=True, slots=True)
class Cell:
    first: int
    style: str
    text: str


@dataclass(frozen=True, slots=True)
class RankGrid:
    size: int
    cells: list[Cell]
    ranks_per_cell: int
    states: list[tuple[str, int]]
    # How many are odd. Those that are listed are the oddest, or else those of the chosen cell.
    odd: int
    listed: list[Rank]


def rank_grid(ranks: Document, incidents: Sequence[Document], chosen: int | None) -> RankGrid:
    states, ratios = ranks["states"], ranks["norm_ratios"]
    born: dict[int, Document] = {}
    own = (each for each in incidents if each["attempt"] == ranks["attempt"])
    # Last come errors, and among them those with the fewest origins, which say most about a rank.
    for each in sorted(own, key=lambda x: (x["severity"] == "error", -len(x["origin_ranks"]))):
        if each["severity"] in ("error", "warning"):
            born |= dict.fromkeys(each["origin_ranks"], each)
    counts: Counter[str] = Counter(states)
    # When a job is killed all its ranks are lost, and none of them is the odd one.
    absent = {state for state in ("lost", "missing") if 2 * counts[state] <= len(states)}

    def style(rank: int) -> str:
        severity, ratio = born[rank]["severity"] if rank in born else None, ratios[rank]
        if severity == "error" or states[rank] in absent:
            return "error" if severity == "error" else "absent"
        apart = ratio is not None and not 1 / _ODD_RATIO < ratio < _ODD_RATIO
        return severity or ("apart" if apart else "usual")

    styles = list(map(style, range(len(states))))
    size = math.ceil(len(states) / _MOST_CELLS)
    cells = [
        _cell(range(len(states))[at : at + size], styles) for at in range(0, len(states), size)
    ]

    def oddness(rank: int) -> tuple[int, int]:
        return _STYLES.index(styles[rank]), len(born[rank]["origin_ranks"]) if rank in born else 0

    odd = sorted((rank for rank, each in enumerate(styles) if each != "usual"), key=oddness)
    if chosen is not None:
        listed: Sequence[int] = range(len(states))[chosen - chosen % size :][:size]
    else:
        listed = range(len(states)) if len(states) <= _LISTED else odd[:_LISTED]
    hosts, devices, steps = ranks["hosts"], ranks["devices"], ranks["steps"]
    return RankGrid(
        size=len(states),
        cells=cells,
        ranks_per_cell=size,
        states=counts.most_common(),
        odd=len(odd),
        listed=[
            Rank(n, hosts[n], devices[n], states[n], steps[n], ratios[n], born.get(n), styles[n])
            for n in listed
        ],
    )


def _cell(ranks: range, styles: Sequence[str]) -> Cell:
    by_style = defaultdict(list)
    for rank in ranks:
        by_style[styles[rank]].append(rank)
    worst = min(by_style, key=_STYLES.index)
    return Cell(ranks[0], worst, numbered("rank", by_style[worst]))
