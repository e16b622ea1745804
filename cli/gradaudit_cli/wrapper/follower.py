"""Keeps up with a run from a thread of its own, so that no auditor can delay a signal."""

import contextlib
import threading
from collections.abc import Sequence
from pathlib import Path
from time import monotonic

from gradaudit.launch import Attached, Launch
from gradaudit.options import Options
from gradaudit.report.spool import spooled_files
from gradaudit_auditor.errors import AuditorError
from gradaudit_cli.errors import Failure
from gradaudit_cli.render.text import counted
from gradaudit_cli.wrapper.announcer import Announcer
from gradaudit_cli.wrapper.job import is_alive
from gradaudit_cli.wrapper.link import Link
from gradaudit_cli.wrapper.remains import spool_remains
from gradaudit_protos.v1.ingest_pb2 import RunEnd

_POLL_SECONDS = 1.0
# All the wrappers of a job together ask a shared auditor about this often, in a second.
_POLLS_PER_JOB = 10
_CALL_SECONDS = 5.0
# At the job's end: for an auditor that has been answering, and at least for one that has not.
_LAST_CALL_SECONDS = 2.0
_LAST_CHANCE_SECONDS = 0.5
# How long an auditor may be away before the user is told.
_ABSENCE_SECONDS = 10.0


class Follower:
    def __init__(self, options: Options, launch: Launch, link: Link, announcer: Announcer) -> None:
        self._options = options
        self._launch = launch
        self._link = link
        self._announcer = announcer
        self._ended = threading.Event()
        self._unanswered_since: float | None = None

    def start(self) -> None:
        threading.Thread(target=self._follow, name="follower", daemon=True).start()

    def finish(self, ending: RunEnd) -> bool:
        """Deliver what is left and read the incidents. Return whether none can be missing."""
        self._ended.set()
        attached = self._launch.attached()
        if not attached:
            return True
        if ending.exit_status and not (ending.stopped or ending.interrupted):
            spool_remains(self._launch, self._options.dir)
        ends = [RunEnd(run_id=run_id) for run_id in dict.fromkeys(r.run_id for r in attached)]
        for end in ends:
            end.MergeFrom(ending)
        timeout = max(_LAST_CHANCE_SECONDS, _LAST_CALL_SECONDS - self._silence())
        try:
            delivery = self._link.deliver(self._spooled(attached), ends, timeout)
            incidents = self._link.incidents([end.run_id for end in ends], _LAST_CALL_SECONDS)
        except (AuditorError, Failure) as error:
            return self._finish_alone(attached, ends, str(error))
        self._name_kept(delivery.kept)
        self._announcer.incidents(incidents, attached, monotonic(), final=True)
        return not delivery.kept

    def _finish_alone(self, attached: list[Attached], ends: Sequence[RunEnd], reason: str) -> bool:
        paths = self._spooled(attached)
        partial, kept = bool(self._options.auditor), []
        try:
            incidents, delivery = self._link.correlate_here(paths, ends)
            self._name_kept(kept := delivery.kept)
        except AuditorError as error:
            incidents, partial, reason = [], True, str(error)
        partial = partial or self._link.store_lost
        self._announcer.incidents(incidents, attached, monotonic(), final=True, from_spool=partial)
        if partial:
            self._announcer.once(f"{reason}; only what this node saw is summed up")
        if waiting := self._spooled(attached):
            to = f" --auditor {self._options.auditor}" if self._options.auditor else ""
            self._announcer.once(
                f"{counted(len(waiting), 'finding')} left in the spool; send with"
                f" `gradaudit deliver --dir {self._options.dir}{to}`"
            )
        return not (partial or kept)

    def _follow(self) -> None:
        pause = _POLL_SECONDS
        while not self._ended.wait(pause):
            with contextlib.suppress(OSError):  # The launch folder goes when the job ends.
                if attached := self._launch.attached():
                    self._announcer.ranks(attached, monotonic())
                    self._poll(attached)
                    pause = self._pause(attached)

    def _poll(self, attached: list[Attached]) -> None:
        self._unanswered_since = self._unanswered_since or monotonic()
        try:
            dead = [rank for rank in attached if not is_alive(rank.pid)]
            if paths := self._spooled(dead):
                self._name_kept(self._link.deliver(paths, [], _CALL_SECONDS).kept)
            run_ids = {rank.run_id for rank in attached}
            incidents = [each for id in run_ids for each in self._link.poll(id, _CALL_SECONDS)]
        except (AuditorError, Failure) as error:
            if self._silence() > _ABSENCE_SECONDS:
                self._announcer.once(f"cannot follow the run: {error}; training goes on", "away")
            return
        self._unanswered_since = None
        if not self._ended.is_set():
            self._announcer.incidents(incidents, attached, monotonic())

    def _silence(self) -> float:
        since = self._unanswered_since
        return 0.0 if since is None else monotonic() - since

    def _pause(self, attached: list[Attached]) -> float:
        here = {rank.rank for rank in attached if rank.attempt_id == attached[-1].attempt_id}
        if not self._options.auditor or 0 in here:
            return _POLL_SECONDS
        return max(_POLL_SECONDS, attached[-1].world_size / len(here) / _POLLS_PER_JOB)

    def _spooled(self, ranks: Sequence[Attached]) -> list[Path]:
        # What a live process holds back, it may yet withdraw.
        return [
            path
            for rank in ranks
            for path in spooled_files(
                self._options.dir, [rank.process_id], held=not is_alive(rank.pid)
            )
        ]

    def _name_kept(self, lines: list[str]) -> None:
        for line in lines:
            self._announcer.once(line)
