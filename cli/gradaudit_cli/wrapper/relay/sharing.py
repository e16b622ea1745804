"""Lets the wrappers of one node share a stream, where each rank has its own, as under `srun`.

The first to claim a socket's name holds the stream, and the others report through it. The name is
in Linux's abstract namespace, so it is free again the moment its holder dies.
"""

import asyncio
import contextlib
import hashlib
import os
import socket
import struct
import sys
import time

from gradaudit_cli.wrapper.relay.connection import Connection
from gradaudit_cli.wrapper.relay.queue import ReportQueue
from gradaudit_cli.wrapper.relay.source import Source
from gradaudit_protos.v1.ingest_pb2 import Bundle, Receipt

# A holder that leaves a bundle unanswered for this long is paused.
_ANSWER_SECONDS = 3.0
_PEER_CREDENTIALS = struct.Struct("3i")


class HolderPaused(Exception):
    """The wrapper that holds the node's stream does not answer."""


class Sharing:
    def __init__(self, queue: ReportQueue, *, auditor: str, run_id: str, host: str) -> None:
        digest = hashlib.sha256(repr((os.getuid(), auditor, run_id, host)).encode()).hexdigest()
        self._name = f"\0gradaudit-{digest}"
        self._queue = queue
        self._listener: socket.socket | None = None

    def join(self) -> "ThroughHolder | None":
        """Return a line to the holder, or None if this wrapper must open a stream itself."""
        if sys.platform != "linux" or self._listener is not None:
            return None
        own = socket.socket(socket.AF_UNIX)
        own.setblocking(False)
        try:
            own.bind(self._name)
        except OSError:
            with contextlib.suppress(OSError):
                own.connect(self._name)
                if _is_this_user(own):
                    return ThroughHolder(own)
            own.close()
            return None
        own.listen(socket.SOMAXCONN)
        self._listener = own
        asyncio.get_running_loop().add_reader(own, self._accept, own)
        return None

    def close(self) -> None:
        if self._listener is not None:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()

    def _accept(self, listener: socket.socket) -> None:
        try:
            peer, _ = listener.accept()
        except OSError:
            return
        if not _is_this_user(peer):
            peer.close()
            return

        def take(payload: bytes) -> None:
            source.add(Bundle.FromString(payload), time.monotonic())

        connection = Connection(peer, take, lambda: source.close(time.monotonic()))
        source: Source = Source(self._queue, connection.send, is_rank=False)


class ThroughHolder:
    """A line to the auditor that leads through another wrapper."""

    def __init__(self, connected: socket.socket) -> None:
        self._answers: asyncio.Queue[Receipt | HolderPaused | None] = asyncio.Queue()
        self._connection = Connection(connected, self._take, lambda: self._answers.put_nowait(None))
        self._deadline: asyncio.TimerHandle | None = None

    async def send(self, bundle: Bundle) -> None:
        self._connection.send(bundle)
        if self._deadline is None:
            loop = asyncio.get_running_loop()
            self._deadline = loop.call_later(
                _ANSWER_SECONDS, self._answers.put_nowait, HolderPaused()
            )

    async def receive(self) -> Receipt | None:
        if isinstance(answer := await self._answers.get(), HolderPaused):
            raise answer
        return answer

    async def close(self) -> None:
        self._connection.close()

    def _take(self, payload: bytes) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None
        self._answers.put_nowait(Receipt.FromString(payload))


def _is_this_user(connected: socket.socket) -> bool:
    """An abstract name has no permissions, so any user can claim it or connect to it."""
    packed = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
    _, uid, _ = _PEER_CREDENTIALS.unpack(packed)
    return bool(uid == os.getuid())
