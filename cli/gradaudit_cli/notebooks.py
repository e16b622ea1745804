"""The findings of notebooks, which have no wrapper to take them from the spool."""

import contextlib
import functools
import tempfile
from pathlib import Path

from gradaudit.notebook import is_a_notebooks


def notebooks_database(folder: Path) -> list[Path]:
    """A temporary database of them, if there are any. The spool stays as it is for the kernel."""
    if not any(folder.glob("spool/*/*")):
        return []
    from gradaudit.report.spool import spooled_files, spooled_goodbyes

    versions = []
    for path in (*spooled_files(folder, held=False), *spooled_goodbyes(folder)):
        with contextlib.suppress(OSError):
            versions.append((path.absolute(), path.stat().st_mtime_ns))
    scratch = _imported(tuple(versions))
    return list(Path(scratch.name).glob("*.db"))


# A query that is under way may still read the one before.
@functools.lru_cache(maxsize=8)
def _imported(versions: tuple[tuple[Path, int], ...]) -> "tempfile.TemporaryDirectory[str]":
    from gradaudit.report.spool import SpoolError, read_spooled

    batches = []
    for path, _ in versions:
        with contextlib.suppress(OSError, SpoolError):
            batches.append(read_spooled(path))
    scratch = tempfile.TemporaryDirectory(prefix="gradaudit-")
    if batches := [each for each in batches if is_a_notebooks(each.rank.job["script"])]:
        from gradaudit_auditor.offline import import_batches

        import_batches(Path(scratch.name, "notebooks.db"), batches)
    return scratch
