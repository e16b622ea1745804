"""How `gradaudit check` ends a job that has made its updates."""

import contextlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from gradaudit.guard import guard
from gradaudit.ranks.barrier import StoreBarrier
from gradaudit.report.link import Link


def end_job(link: Link, close_agent: Callable[[], None], patience: float) -> NoReturn:
    """No `finally` block or exit handler of the script's runs, since it might save a checkpoint."""
    rank = link.reporter.rank
    # Each rank first leaves what its peers' checks need, and none exits while another still reads.
    for turn, work in (("checked", close_agent), ("closed", lambda: None)):
        barrier = StoreBarrier(f"{rank.attempt_id}/{turn}", rank.world_size)
        barrier.arrive(diagnosing=False)
        guard(barrier.wait, patience)
        guard(work)
    if link.launch is not None:
        guard(link.launch.mark, "checked")
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.write("\n" * (stream is sys.stderr and rank.rank == 0))  # Ends a progress bar.
            stream.flush()
    for worker in multiprocessing.active_children():
        worker.kill()
    if parent := multiprocessing.parent_process():  # It would go on after `spawn`.
        with contextlib.suppress(ProcessLookupError):
            os.kill(parent.pid or os.getpid(), signal.SIGKILL)
    os._exit(0)
