"""Writes the spool from a thread of its own, so that a disk that hangs delays no report."""

import threading
from collections.abc import Callable

from gradaudit.guard import guard
from gradaudit.report.outbox import Outbox
from gradaudit_protos.v1.ingest_pb2 import Batch, Finding


class Spooler:
    def __init__(
        self, outbox: Outbox, wrap: Callable[[Finding], Batch], on_written: Callable[[], None]
    ) -> None:
        self._outbox = outbox
        self._wrap = wrap
        self._on_written = on_written
        self._wake = threading.Event()
        self._must_write = self._closing = False
        self._goodbye: Batch | None = None
        # Python starts no thread at exit, when the first finding may be made.
        self._thread = threading.Thread(target=self._run, name="gradaudit-spool", daemon=True)
        self._thread.start()

    def wake(self, *, write: bool) -> None:
        """Remove the files of committed findings, and with `write` store those that wait."""
        if write:
            self._must_write = True
        self._wake.set()

    def close(self, goodbye: Batch | None, seconds: float) -> None:
        self._goodbye, self._closing = goodbye, True
        self._wake.set()
        self._thread.join(seconds)

    def _run(self) -> None:
        closing = False
        while not closing:
            self._wake.wait()
            self._wake.clear()
            closing = self._closing
            guard(self._outbox.remove_finished)
            if self._must_write or closing:
                self._must_write = False
                guard(self._outbox.write_spool, self._wrap)
            self._on_written()
        guard(self._outbox.close, self._goodbye)
