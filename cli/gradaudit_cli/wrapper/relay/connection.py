"""A Unix socket whose messages an event loop hands to a function."""

import asyncio
import socket
from collections.abc import Callable

from google.protobuf.message import Message

from gradaudit.report.message_socket import MessageSocket


class Connection:
    """Asyncio's own streams drop what is unread when a write fails: a dead rank's last words."""

    def __init__(
        self,
        connected: socket.socket,
        on_message: Callable[[bytes], None],
        on_end: Callable[[], None],
    ) -> None:
        self.closed = False
        self._messages = MessageSocket(connected)
        self._on_message = on_message
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(connected, self.read)

    def send(self, message: Message) -> None:
        if not self.closed:
            self._messages.send(message)
            if self._messages.backlog:
                self._loop.add_writer(self._messages.socket, self._flush)

    def read(self) -> None:
        try:
            for payload in self._messages.receive():
                self._on_message(payload)
        except Exception:
            self.close()
            raise
        if self._messages.ended:
            self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._messages.socket)
            self._loop.remove_writer(self._messages.socket)
            self._messages.socket.close()
            self._on_end()

    def _flush(self) -> None:
        self._messages.flush()
        if not self._messages.backlog:
            self._loop.remove_writer(self._messages.socket)
