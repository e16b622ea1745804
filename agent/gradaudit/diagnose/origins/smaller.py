"""Forms of a step that take less memory, for when its replay has run out of that."""

import dataclasses
from collections import Counter
from collections.abc import Iterator

from gradaudit.diagnose.origins.origin import Origin
from gradaudit.diagnose.origins.step import Step
from gradaudit.diagnose.origins.trials import Changes, batch_of

_MOST_PARTS = 64


def offloading(step: Step) -> Step:
    return dataclasses.replace(step, offloads=True)


def rows_of(step: Step) -> int:
    """The length that most of its inputs have. 0 if its samples cannot be taken apart."""
    batch = [each.value for each in batch_of(step.entries) if each.value.ndim]
    lengths = Counter(len(each) for each in batch if not each.is_nested)
    return lengths.most_common(1)[0][0] if lengths and step.exchange is None else 0


def divisions(rows: int) -> Iterator[list[range]]:
    """The rows in ever smaller parts."""
    size = rows
    while size > 1 and rows / size < _MOST_PARTS:
        size = -(-size // 4)
        yield [range(start, min(rows, start + size)) for start in range(0, rows, size)]


def only(step: Step, rows: int, part: range) -> Changes:
    slots = (each for each in batch_of(step.entries) if each.value.shape[:1] == (rows,))
    return {each: each.value[part.start : part.stop] for each in slots}


def lies_within_samples(origin: Origin, part: range) -> bool:
    """Otherwise it may come of leaving samples out, as the mean of no labels does."""
    shape = list(origin.output.shape) if origin.output else []
    return bool(shape) and len(part) > 1 and shape[0] % len(part) == 0
