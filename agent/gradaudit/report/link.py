"""The way to the auditor. It opens at first use, so its threads wait for training."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

import torch

from gradaudit.guard import ERRORS
from gradaudit.options import Options
from gradaudit.ranks.collectives import COLLECTIVES
from gradaudit.ranks.identity import RunIdentity
from gradaudit.report.pacing import report_seconds
from gradaudit.report.progress import ModelProgress
from gradaudit.report.waits import Waits
from gradaudit.run_dir.launch import Launch

if TYPE_CHECKING:
    from gradaudit.report.reporter import Reporter


class Link:
    def __init__(self, options: Options, identity: RunIdentity) -> None:
        self.launch = Launch.from_env()
        self.opened: Reporter | None = None
        self._options = options
        self._identity = identity
        self._opening = threading.Lock()
        self._followed: dict[str, ModelProgress] = {}

    @property
    def reporter(self) -> Reporter:
        return self.opened or self._open(torch.device("cpu"))

    def _open(self, device: torch.device) -> Reporter:
        with self._opening:
            return self._open_once(device)

    def _open_once(self, device: torch.device) -> Reporter:
        if self.opened is None:
            from gradaudit.report.reporter import Reporter

            rank = self._identity.describe_rank(self._options, device)
            rank.report_seconds = report_seconds(rank.world_size)
            self.opened = Reporter(rank, self._options, self.launch, Waits())
            COLLECTIVES.observer = self.opened.stalls if rank.world_size > 1 else None
            ERRORS.on_first = self.opened.hurry
        return self.opened

    def follow(self, progress: ModelProgress, device: torch.device) -> None:
        """From now on this model is reported. Call it from the thread that trains."""
        reporter = self.opened or self._open(device)
        reporter.training_thread = threading.get_ident()
        if self._followed.get(progress.model.key) is not progress:
            self._followed[progress.model.key] = progress
            reporter.follow(progress)

    def follow_for(self, thread: int, progress: ModelProgress) -> None:
        """From another thread than the one that is to train."""
        reporter = self.reporter
        reporter.training_thread = thread
        reporter.follow(progress)

    def note_error(self, progress: ModelProgress, error: BaseException | None) -> None:
        """A call that may have been waiting for peers has ended, perhaps because one is gone."""
        lost = isinstance(error, RuntimeError) and any(
            word in str(error).lower() for word in ("gloo", "nccl", "timed out", "connection")
        )
        if lost and progress.peers.waiting_since is not None:
            self.reporter.stalls.collective_failed(progress, error)

    def close(self) -> None:
        if self.opened is not None:
            COLLECTIVES.observer = None
            self.opened.close()
