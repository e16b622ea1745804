"""Ranks that wait for each other before any model has started the agent.

A thread looks now and then. Only once some rank has waited for long do they all begin to report.
"""

import atexit
import os
import threading
import time
from typing import Any

from gradaudit.guard import guard
from gradaudit.hooks.events import Reaction
from gradaudit.options import OptionError, Options, disabled
from gradaudit.ranks.peers import PeerState
from gradaudit.startup.attachment import ATTACHMENT
from gradaudit.torch_internals.collectives import group_timeouts
from gradaudit.torch_internals.distributed import (
    connect_this_thread_to_the_store,
    default_store,
    rank_and_world_size,
)

_KEY = "gradaudit/waiting-at-start-up"
# Shares of the time after which a wait is an incident: between two looks, and of a long wait.
_PAUSE, _LONG = 1 / 16, 1 / 4
_EXIT_SECONDS = 1.0


class StartUp:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._ended = threading.Event()

    def forked(self) -> None:
        self._thread, self._ended = None, threading.Event()

    def initializing(self, _args: Any, _kwargs: Any) -> Reaction:
        return lambda _result, error: None if error else self._begin()

    def _begin(self) -> None:
        self.end()
        if not ATTACHMENT.automatic or disabled() or rank_and_world_size()[1] == 1:
            return
        try:
            limit = min(Options.from_env().stall_seconds, *group_timeouts().values(), 3600)
        except OptionError:  # The agent says so when it starts.
            return
        self._ended = threading.Event()
        watch = (self._watch, limit, threading.get_ident(), self._ended)
        self._thread = threading.Thread(target=guard, args=watch, name="gradaudit", daemon=True)
        self._thread.start()
        atexit.register(self.end)

    def end(self) -> None:
        self._ended.set()
        if self._thread is not None:
            self._thread.join(_EXIT_SECONDS)

    def _watch(self, limit: float, main_thread: int, ended: threading.Event) -> None:
        began, waits = time.monotonic(), None
        while not ended.wait(_PAUSE * limit) and not ATTACHMENT.is_reporting():
            from gradaudit.report.waits import Waits

            waits = waits or Waits()
            pending = waits.pending(main_thread)
            waited = pending is not None and time.monotonic() - pending.since > _LONG * limit
            try:
                connect_this_thread_to_the_store()
                anyone_waits = default_store().add(_KEY, int(waited))
            except (RuntimeError, ValueError):  # The process group is gone.
                return
            if anyone_waits and not ended.is_set():
                _report(began, main_thread)


def _report(began: float, main_thread: int) -> None:
    from gradaudit.report.progress import ModelProgress
    from gradaudit_protos.v1.ingest_pb2 import Model

    described = Model(key="start-up", group_size=rank_and_world_size()[1])
    progress = ModelProgress(described, PeerState())
    progress.round_began, progress.removed = began, True
    if (link := ATTACHMENT.link()) is not None:
        link.follow_for(main_thread, progress)


START_UP = StartUp()
os.register_at_fork(after_in_child=START_UP.forked)
