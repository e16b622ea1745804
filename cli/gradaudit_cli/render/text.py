"""Small pieces of text. Whatever came from a job goes through `plain` before a terminal sees it."""

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from gradaudit.sites import from_its_package

_MAX_RANGES = 8


def plain(value: object) -> str:
    """Spell out control characters, so that a name can neither add a line nor move the cursor."""
    if (text := str(value)).isprintable():
        return text
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )


def say(*lines: str) -> None:
    """Write to standard error in one piece, since a job writes there too."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write("".join(f"gradaudit: {plain(line)}\n" for line in lines))
        sys.stderr.flush()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_of(count: float) -> str:
    """Bytes, in the units of 1,024 that the options use."""
    for unit in ("B", "KB", "MB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:,.1f} GB"


def ranges(numbers: Iterable[int]) -> str:
    """`0-3, 7` for 0, 1, 2, 3, 7, cut short when there are many pieces."""
    ordered = sorted(set(numbers))
    runs = [
        [number for _, number in run]
        for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    shown = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:_MAX_RANGES]]
    hidden = sum(len(run) for run in runs[_MAX_RANGES:])
    return ", ".join(shown) + (f" and {hidden:,} more" if hidden else "")


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """`rank 1`, or `ranks 0-3`."""
    unique = set(numbers)
    return f"{noun}{'' if len(unique) == 1 else 's'} {ranges(unique)}"


def listed(names: list[str], total: int = 0, limit: int = 5) -> str:
    hidden = max(total, len(names)) - len(names[:limit])
    return ", ".join(names[:limit]) + (f" and {hidden:,} more" if hidden else "")


def location(site: Mapping[str, Any]) -> str:
    """`file:line`, from its package if it is installed, else from the working directory."""
    file = str(site.get("file") or "?")
    if site.get("library"):
        file = from_its_package(file)
    with contextlib.suppress(OSError):
        file = file.removeprefix(os.path.join(os.getcwd(), ""))
    return f"{file}:{site.get('line')}"


def timestamp(seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
    except (OverflowError, OSError, ValueError):
        return "an impossible time"
