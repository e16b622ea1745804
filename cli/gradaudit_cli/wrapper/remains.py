"""After a job that failed: what each rank left, for the auditor to name the one that caused it."""

import contextlib
from pathlib import Path

from gradaudit.launch import Launch
from gradaudit.report.journal import read_journal
from gradaudit.report.spool import Spool


def spool_remains(launch: Launch, folder: Path) -> None:
    """A rank that aborts or is killed cannot report, so the wrapper does it from its journal."""
    with contextlib.suppress(OSError):
        for rank in launch.attached():
            status = launch.exit_status(rank.pid)
            if batch := read_journal(launch.journals, rank.process_id, status):
                Spool(folder, rank.process_id).put(batch)
