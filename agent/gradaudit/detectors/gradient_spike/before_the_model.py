"""An input that is out of range may be no data: the script may have computed it.

The log has the operations that came before the model's call, in this step and in earlier ones.
"""

import math
import re
import statistics
from typing import NamedTuple

from gradaudit.detectors.gradient_spike.amplifiers import amplifies
from gradaudit.detectors.gradient_spike.magnitudes import Range, Traced, range_of
from gradaudit.record.entries import OP, Entry
from gradaudit.record.log import Log
from gradaudit.sites import Place

_COMPARED = 3
# A large number that the script writes or multiplies in counts as data.
_WITH_CONSTANTS = re.compile("setitem|fill|mul|add|index_put")


class Maker(NamedTuple):
    """With no `op`, something made it that cannot be looked into."""

    op: str = ""
    place: Place = Place()
    ranges: tuple[tuple[str, Range, Range], ...] = ()


def find_maker(log: Log, storage: int, moment: int, now: Range, usual: Range) -> Maker | None:
    """What made the values of this storage large. None if they came as data."""
    records, ratio = [each for each in log.context if each.number < moment], now.times(usual)
    while records:
        record = records.pop()
        made = {key for key, _ in record.storages} - {each.memory.key for each in record.operands}
        if storage in made and log.was_delivered(storage):
            return None
        if storage not in made and all(
            storage != each.memory.key for each in record.written_operands
        ):
            continue
        ours, theirs = _operands(record), _usual_operands(record, records)
        if record.kind != OP:
            return Maker()
        if ours is None or theirs is None:  # A line that no ordinary step runs is how data comes.
            return None
        name, place = record.target.__name__.strip("_"), Place(record.stack)
        this = Traced(name, "", place, ours, [now])
        ranges = tuple((n, a, b) for (n, a), (_, b) in zip(ours, theirs, strict=True))
        grown = [a.times(b) for _, a, b in ranges]
        if amplifies(this, this._replace(operands=theirs, outputs=[usual]), ratio):
            by_a_constant = _WITH_CONSTANTS.search(name) and (len(ours) == 1 or name == "setitem")
            return None if by_a_constant else Maker(name, place, ranges)
        if max(grown, default=0) < math.sqrt(now.times(usual)) / 2:
            return None
        furthest = grown.index(max(grown))
        storage, (_, now, usual) = record.operands[furthest].memory.key, ranges[furthest]
    return None


def _operands(record: Entry) -> list[tuple[str, Range]] | None:
    tensors = [each.as_it_was() for each in record.operands]
    ranges = [range_of(each) for each in tensors if each is not None]
    named = [(f"operand {number}", each) for number, each in enumerate(ranges)]
    return named if len(ranges) == len(tensors) else None


def _usual_operands(record: Entry, earlier: list[Entry]) -> list[tuple[str, Range]] | None:
    """From the same call in the latest steps. A line may make that call several times."""

    def is_alike(other: Entry) -> bool:
        same = other.target is record.target and len(other.operands) == len(record.operands)
        return same and other.stack[:1] == record.stack[:1]

    by_phase: dict[object, list[Entry]] = {}
    for each in filter(is_alike, earlier):
        by_phase.setdefault(each.phase, []).append(each)
    turn = len(by_phase.pop(record.phase, []))
    twins = [each[turn] for each in by_phase.values() if len(each) > turn][-_COMPARED:]
    known = [each for each in map(_operands, twins) if each is not None]
    if not known:
        return None
    return [
        (each[0][0], Range(*map(statistics.median, zip(*(r for _, r in each), strict=True))))
        for each in zip(*known, strict=True)
    ]
