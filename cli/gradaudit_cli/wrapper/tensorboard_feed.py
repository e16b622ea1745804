"""`--tensorboard`: copies the run from its auditor to an event file, on a thread of its own."""

import threading
from pathlib import Path

from gradaudit_auditor.errors import AuditorError
from gradaudit_auditor.queries import Document
from gradaudit_cli.render.text import say
from gradaudit_cli.tensorboard_events import EventFile
from gradaudit_cli.wrapper.inbox import Inbox
from gradaudit_cli.wrapper.link import Link

# A rank sends its layers' history this often.
_FEED_SECONDS = 30.0
_CALL_SECONDS = 2.0
_LAST_SECONDS = 20.0


class TensorBoardFeed:
    """Only the wrapper of rank 0 writes, so that all nodes may be given one folder."""

    def __init__(self, folder: Path, inbox: Inbox, link: Link) -> None:
        self._file = EventFile(folder)
        self._inbox = inbox
        self._link = link
        self._ended = threading.Event()
        self._last_incidents: list[Document] = []
        self._thread = threading.Thread(target=self._feed, name="tensorboard", daemon=True)
        self._thread.start()

    def close(self, incidents: list[Document]) -> None:
        """`incidents` are the launch's, which are known even without an auditor."""
        self._last_incidents = incidents
        self._ended.set()
        self._thread.join(_LAST_SECONDS)
        if self._thread.is_alive():
            say(f"--tensorboard was given up after {_LAST_SECONDS:.0f} s")

    def _feed(self) -> None:
        try:
            while not self._ended.wait(_FEED_SECONDS):
                self._copy(final=False)
            self._copy(final=True)
        except OSError as error:
            say(f"--tensorboard cannot write {self._file.path}: {error.strerror}")
        except Exception as error:  # Such as a TensorBoard that refuses this protobuf.
            say(f"--tensorboard has failed: {type(error).__name__}: {error}")

    def _copy(self, *, final: bool) -> None:
        firsts = (rank for rank in self._inbox.attached() if rank.rank == 0)
        attempts = list(dict.fromkeys((rank.run_id, rank.attempt_id) for rank in firsts))
        try:
            for run_id, attempt in attempts:
                with self._link.open(run_id, _CALL_SECONDS) as source:
                    histories = source.history(run_id, attempt)
                    found = [] if final else source.incidents(run_id=run_id).incidents
                own = [each for each in found if each["attempt"] == attempt]
                self._file.add(histories, own, final=final or (run_id, attempt) != attempts[-1])
        except AuditorError as error:
            if final:
                say(f"--tensorboard lacks the end of the history: {error}")
        if final and attempts:
            self._file.add([], self._last_incidents, final=True)
