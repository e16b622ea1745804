"""A rank's Unix socket to its wrapper. It needs no gRPC, no thread and no disk."""

import os
import socket
import weakref

from gradaudit.report.line import Line
from gradaudit.report.message_socket import MessageSocket
from gradaudit.run_dir.launch import Launch
from gradaudit_protos.v1.ingest_pb2 import Bundle, Receipt

_OPEN: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class WrapperLine(Line):
    def __init__(self, launch: Launch) -> None:
        """Raises `OSError` if no wrapper listens."""
        super().__init__()
        self.socket = socket.socket(socket.AF_UNIX)
        self._messages = MessageSocket(self.socket)
        _OPEN.add(self.socket)
        try:
            with launch.socket_address() as address:
                self.socket.connect(address)
        except OSError:
            self.close()
            raise

    @property
    def backlog(self) -> int:
        return self._messages.backlog

    def send(self, bundle: Bundle) -> None:
        self._messages.send(bundle)

    def exchange(self) -> None:
        """Write what the socket now takes, and read what has come."""
        self._messages.flush()
        for payload in self._messages.receive():
            self.receipt = Receipt.FromString(payload)
        self.ended = self._messages.ended

    def close(self) -> None:
        self.socket.close()


def _close_inherited() -> None:
    """The wrapper learns of a rank's death when its socket closes, so no worker may keep it."""
    for each in list(_OPEN):
        each.close()


os.register_at_fork(after_in_child=_close_inherited)
