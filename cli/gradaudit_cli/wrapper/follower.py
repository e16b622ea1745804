"""Keeps up with a run from a thread of its own, so that no auditor can delay a signal."""

import contextlib
import random
import threading
import time
from time import monotonic

from gradaudit.options import Options
from gradaudit_auditor.errors import AuditorError
from gradaudit_auditor.in_memory import InMemory
from gradaudit_cli.errors import Failure
from gradaudit_cli.wrapper.announcer import Announcer
from gradaudit_cli.wrapper.attached import Attached
from gradaudit_cli.wrapper.inbox import Inbox
from gradaudit_cli.wrapper.job import is_alive
from gradaudit_cli.wrapper.leftovers import undelivered
from gradaudit_cli.wrapper.link import Link

_POLL_SECONDS = 1.0
# All the wrappers of a job together ask a shared auditor about this often, in a second.
_POLLS_PER_JOB = 10
_CALL_SECONDS = 5.0
# How long an auditor may be away before the user is told, and is told of errors without it.
_ABSENCE_SECONDS = 10.0


class Follower:
    def __init__(self, options: Options, inbox: Inbox, link: Link, announcer: Announcer) -> None:
        self._options = options
        self._inbox = inbox
        self._link = link
        self._announcer = announcer
        self._ended = threading.Event()
        self._unanswered_since: float | None = None

    def start(self) -> None:
        threading.Thread(target=self._follow, name="follower", daemon=True).start()

    def stop(self) -> float:
        """Return how long the auditor has left a call unanswered."""
        self._ended.set()
        return self._silence()

    def _follow(self) -> None:
        pause, polled = _POLL_SECONDS, False
        while not self._ended.wait(pause):
            with contextlib.suppress(OSError):  # The launch folder goes when the job ends.
                if attached := self._inbox.attached():
                    self._announcer.ranks(attached, monotonic())
                    pause = self._pause(attached)
                    # The nodes of a large job start together, and must not ask together.
                    if polled or pause <= _POLL_SECONDS:
                        self._poll(attached)
                    else:
                        pause *= random.random()
                    polled = True
                    if pause > _POLL_SECONDS:  # An auditor pays for each open connection.
                        self._link.hang_up()
                    self._stand_in_for_auditor(attached)

    def _poll(self, attached: list[Attached]) -> None:
        self._unanswered_since = self._unanswered_since or monotonic()
        try:
            self._deliver_for_the_dead([rank for rank in attached if not is_alive(rank.pid)])
            run_ids = {rank.run_id for rank in attached}
            incidents = [each for id in run_ids for each in self._link.poll(id, _CALL_SECONDS)]
        except (AuditorError, Failure) as error:
            if self._silence() > _ABSENCE_SECONDS:
                self._announcer.once(f"cannot follow the run: {error}; training goes on", "away")
            return
        self._unanswered_since = None
        if not self._ended.is_set():
            self._announcer.incidents(incidents, attached, monotonic(), stored=self._link.keeps)

    def _deliver_for_the_dead(self, dead: list[Attached]) -> None:
        """A rank may have spooled a finding and died before it could send it."""
        # A store that will not be kept must not empty the spool.
        if self._link.keeps and (paths := undelivered(self._options.dir, dead, self._inbox)):
            for line in self._link.deliver(paths, [], [], _CALL_SECONDS).kept:
                self._announcer.once(line)

    def _stand_in_for_auditor(self, attached: list[Attached]) -> None:
        """One that is away, or that answers and cannot write, must not hold back an error."""
        now = time.time()
        away = self._silence() > _ABSENCE_SECONDS
        if self._ended.is_set() or not (
            away or self._inbox.has_overdue_origin(now - _ABSENCE_SECONDS)
        ):
            return
        seen = InMemory(self._inbox.reports(), now).incidents
        errors = [each for each in seen if each["severity"] == "error" and each["origin_ranks"]]
        self._announcer.incidents(errors, attached, monotonic(), from_spool=True, stored=False)

    def _silence(self) -> float:
        since = self._unanswered_since
        return 0.0 if since is None else monotonic() - since

    def _pause(self, attached: list[Attached]) -> float:
        here = {rank.rank for rank in attached if rank.attempt_id == attached[-1].attempt_id}
        if not self._options.auditor or 0 in here:
            return _POLL_SECONDS
        return max(_POLL_SECONDS, attached[-1].world_size / len(here) / _POLLS_PER_JOB)
