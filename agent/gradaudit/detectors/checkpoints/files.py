"""A checkpoint's file, which may since have been renamed, overwritten or removed."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_SEARCHED = 2000


class Written(NamedTuple):
    file: str
    is_folder: bool
    # The inode, the size and the time of the last write, none of which a rename changes.
    stamp: list[int]
    # By model key: the steps that each model in it had completed.
    steps: dict[str, int]
    # The models whose very values it had. It may else hold an average, a teacher or gradients.
    current: list[str]
    is_copy: bool = False

    def order(self, model: str) -> tuple[int, ...]:
        """The greatest is the one to go back to."""
        return self.steps[model], model in self.current, not self.is_copy, self.stamp[2]

    def path_now(self) -> str | None:
        for file in _places(Path(self.file)):
            if stamp_of(file) == self.stamp:
                return str(file.parent if self.is_folder else file)
        return None


def stamp_of(file: Path) -> list[int] | None:
    try:
        status = file.stat()
    except (OSError, ValueError):
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def _places(file: Path) -> Iterator[Path]:
    """Where it was, under another name there, one folder up or down, or in a renamed folder."""
    yield file
    beside, above = _listing(file.parent), _listing(file.parent.parent)
    yield from (*beside, *above)
    yield from (each / file.name for each in (*above, *beside))


def _listing(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return [Path(each.path) for each in itertools.islice(entries, _SEARCHED)]
    return []
