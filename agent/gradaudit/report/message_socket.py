"""Protobuf messages on a Unix socket that never blocks. Each follows its length, in four bytes."""

import contextlib
import socket
from collections import deque

from google.protobuf.message import Message

_HEADER_BYTES = 4
# A script may have given SIGPIPE its default action back.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class MessageSocket:
    """What the socket has taken can be read even after its writer has died."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self.socket = connected
        # The other end has closed, and all that it wrote has been read.
        self.ended = False
        self._unsent: deque[memoryview] = deque()
        self._received = bytearray()

    @property
    def backlog(self) -> int:
        """How many messages the socket has not taken yet."""
        return len(self._unsent)

    def send(self, message: Message) -> None:
        payload = message.SerializeToString()
        self._unsent.append(memoryview(len(payload).to_bytes(_HEADER_BYTES, "big") + payload))
        self.flush()

    def flush(self) -> None:
        # If the other end is gone, `receive` finds that out once it has read the last message.
        with contextlib.suppress(OSError):
            while self._unsent:
                if rest := self._unsent[0][self.socket.send(self._unsent[0], _NO_SIGNAL) :]:
                    self._unsent[0] = rest
                else:
                    self._unsent.popleft()

    def receive(self) -> list[bytes]:
        """Return the whole messages that have come."""
        try:
            while data := self.socket.recv(1 << 16):
                self._received += data
            self.ended = True
        except OSError as error:
            self.ended = not isinstance(error, BlockingIOError)
        messages, buffer = [], self._received
        while len(buffer) >= (end := _HEADER_BYTES + int.from_bytes(buffer[:_HEADER_BYTES], "big")):
            messages.append(bytes(buffer[_HEADER_BYTES:end]))
            del buffer[:end]
        return messages
