"""Lets the reporter's thread sleep until another thread or its wrapper has something for it."""

import contextlib
import select
import socket

from gradaudit.report.line import Line
from gradaudit.report.wrapper_line import WrapperLine


class Alarm:
    def __init__(self) -> None:
        self._ear, self._bell = socket.socketpair()
        for each in (self._ear, self._bell):
            each.setblocking(False)

    def ring(self) -> None:
        with contextlib.suppress(OSError):  # It is full, and so has rung, or it is closed.
            self._bell.send(b"!")

    def wait(self, seconds: float, line: Line | None) -> None:
        # Unlike `select`, `poll` takes descriptors above 1,023.
        watched = select.poll()
        watched.register(self._ear, select.POLLIN)
        if isinstance(line, WrapperLine):
            watched.register(line.socket, select.POLLIN | (select.POLLOUT if line.backlog else 0))
        watched.poll(1000 * max(0.0, seconds))
        with contextlib.suppress(BlockingIOError):
            self._ear.recv(1 << 16)

    def close(self) -> None:
        self._bell.close()
        self._ear.close()
