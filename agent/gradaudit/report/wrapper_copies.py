"""A copy of each finding for the wrapper, over a socket: it needs no disk and no auditor."""

import socket
import threading
from collections.abc import Callable, Mapping

from gradaudit.report.spool import framed
from gradaudit.run_dir.launch import Launch
from gradaudit_protos.v1.ingest_pb2 import Ack, Batch, Finding, WrapperNote

_SEND_SECONDS = 0.5
# A script may have given SIGPIPE its default action back.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class WrapperCopies:
    """Any thread may add to what waits. Only the reporter's calls `flush`."""

    def __init__(self, launch: Launch, wrap: Callable[..., Batch]) -> None:
        self._launch = launch
        self._wrap = wrap
        self._lock = threading.Lock()
        # By topic, so that a later revision takes the place of one that was not sent.
        self._waiting: dict[tuple[str, str], WrapperNote] = {}
        self._refused = False

    @property
    def untried(self) -> bool:
        """Whether waiting for the next `flush` is of any use."""
        return bool(self._waiting) and not self._refused

    def attach(self) -> None:
        self._add(("attach", ""), WrapperNote(batch=self._wrap()))

    def put(self, finding: Finding, *, held: bool) -> None:
        self._add(("finding", finding.id), WrapperNote(batch=self._wrap(finding), held=held))

    def withdraw(self, finding_id: str) -> None:
        self._add(("finding", finding_id), WrapperNote(withdrawn=finding_id))

    def committed(self, revisions: Mapping[str, int]) -> None:
        for finding_id, revision in revisions.items():
            note = WrapperNote(ack=Ack(committed={finding_id: revision}))
            self._add(("committed", finding_id), note)

    def goodbye(self, batch: Batch, *, committed: bool) -> None:
        self._add(("goodbye", ""), WrapperNote(batch=batch, ack=Ack(goodbye=committed)))

    def flush(self) -> None:
        """What the wrapper does not take is sent the next time."""
        with self._lock:
            notes = list(self._waiting.items())
        for topic, note in notes:
            try:
                self._send(note)
            except OSError:
                self._refused = True
                return
            with self._lock:
                if self._waiting[topic] is note:
                    del self._waiting[topic]
        self._refused = False

    def _add(self, topic: tuple[str, str], note: WrapperNote) -> None:
        with self._lock:
            self._waiting[topic] = note

    def _send(self, note: WrapperNote) -> None:
        # A connection for each note leaves none open for a forked worker to inherit.
        with socket.socket(socket.AF_UNIX) as connection, self._launch.inbox_address() as address:
            connection.settimeout(_SEND_SECONDS)
            connection.connect(address)
            connection.sendall(framed(note.SerializeToString()), _NO_SIGNAL)
            connection.shutdown(socket.SHUT_WR)
