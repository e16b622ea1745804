"""Keeps a node's stream to the auditor open, and empties the node's queue into it."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import grpc

from gradaudit_cli.errors import Failure
from gradaudit_cli.wrapper.relay.queue import ReportQueue
from gradaudit_cli.wrapper.relay.sharing import HolderPaused, Sharing, ThroughHolder
from gradaudit_protos.connect import Backoff, Credentials
from gradaudit_protos.v1.ingest_pb2 import Bundle, Receipt
from gradaudit_protos.v1.ingest_pb2_grpc import IngestStub

# Gives the auditor's address and the credentials for it, or None while it has no address.
Route = Callable[[], tuple[str, Credentials] | None]

_NO_ADDRESS_SECONDS = 0.1


class Uplink:
    """For one run. Build and use it on an event loop."""

    def __init__(self, route: Route) -> None:
        self._news = asyncio.Event()
        self.queue = ReportQueue(self._news.set)
        # Why the auditor takes no reports, where waiting is unlikely to help.
        self.refusal = ""
        self._route = route

    async def run(self, sharing: Sharing | None = None) -> None:
        """Return once no source is left and all that they sent is committed."""
        backoff, may_share = Backoff(), True
        while not self.queue.idle:
            began = time.monotonic()
            line = (sharing.join() if sharing and may_share else None) or self._open_stream()
            may_share = True
            try:
                await (self._converse(line) if line else asyncio.sleep(_NO_ADDRESS_SECONDS))
            except HolderPaused:
                may_share = False
            self.queue.lose_stream(now := time.monotonic())
            if isinstance(line, _Stream):
                self.refusal = line.refusal
                if not self.queue.idle:
                    await asyncio.sleep(backoff.pause(self.queue.streams_in_job, now - began))
            elif line is not None:
                await asyncio.sleep(_NO_ADDRESS_SECONDS)

    def _open_stream(self) -> "_Stream | None":
        try:
            return _Stream(*route) if (route := self._route()) else None
        except OSError as error:
            self.refusal = f"cannot read {error.filename}: {error.strerror}"
        except Failure as failure:  # Its token file has gone.
            self.refusal = str(failure)
        return None

    async def _converse(self, line: "_Stream | ThroughHolder") -> None:
        tasks = [asyncio.create_task(each(line)) for each in (self._speak, self._listen)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await line.close()

    async def _speak(self, line: "_Stream | ThroughHolder") -> None:
        loop = asyncio.get_running_loop()
        while not self.queue.idle:
            self._news.clear()
            for bundle in self.queue.take(time.monotonic()):
                await line.send(bundle)
            pause = self.queue.due - time.monotonic()
            timer = loop.call_later(pause, self._news.set) if pause < math.inf else None
            await self._news.wait()
            if timer is not None:
                timer.cancel()

    async def _listen(self, line: "_Stream | ThroughHolder") -> None:
        while (receipt := await line.receive()) is not None:
            self.refusal = ""
            self.queue.take_receipt(receipt)


class _Stream:
    """The gRPC call."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        self.refusal = ""
        self._credentials = credentials
        self._channel = credentials.open_async_channel(address)
        stub: Any = IngestStub(self._channel)
        self._call = stub.Stream(metadata=credentials.metadata(address))

    async def send(self, bundle: Bundle) -> None:
        with contextlib.suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            await self._call.write(bundle)  # If it fails, so does `receive`, with the reason.

    async def receive(self) -> Receipt | None:
        try:
            answer = await self._call.read()
        except grpc.aio.AioRpcError as error:
            self.refusal = self._credentials.refusal(error.code(), error.details() or "")
            return None
        return answer if isinstance(answer, Receipt) else None

    async def close(self) -> None:
        await self._channel.close()
