"""After a job that failed: what each rank left, for the auditor to name the one that caused it."""

import contextlib

from gradaudit.report.journal import read_journal
from gradaudit.run_dir.launch import Launch
from gradaudit_cli.wrapper.inbox import Inbox


def collect_remains(launch: Launch, inbox: Inbox) -> None:
    """A rank that aborts or is killed cannot report, so the wrapper does it from its journal."""
    with contextlib.suppress(OSError):
        for rank in inbox.attached():
            status = launch.exit_status(rank.pid)
            if batch := read_journal(launch.journals, rank.process_id, status):
                inbox.add(batch)
