"""Takes what this launch's ranks report, keeps a copy in the inbox, and passes it on.

It has a thread and an event loop of its own, which touch neither `--dir` nor the terminal, so that
nothing holds a report up.
"""

import asyncio
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from gradaudit_cli.wrapper.inbox import Inbox
from gradaudit_cli.wrapper.relay.connection import Connection
from gradaudit_cli.wrapper.relay.sharing import Sharing
from gradaudit_cli.wrapper.relay.source import Source
from gradaudit_cli.wrapper.relay.uplink import Uplink
from gradaudit_protos.connect import Credentials
from gradaudit_protos.v1.ingest_pb2 import Batch, Bundle, Rank

# Takes a rank's `--auditor` and its run's id. Gives what a `Route` does.
Router = Callable[[str, str], tuple[str, Credentials] | None]

_LOOK_SECONDS = 0.01


class Node:
    def __init__(self, listener: socket.socket, inbox: Inbox, router: Router) -> None:
        self._listener = listener
        self._inbox = inbox
        self._router = router
        self._connections: set[Connection] = set()
        # By `--auditor` and run id.
        self._uplinks: dict[tuple[str, str], tuple[Uplink, asyncio.Task[None]]] = {}
        self._failure: Future[None] = Future()
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(self._fail)
        self._loop.add_reader(listener, self._accept)
        threading.Thread(target=self._loop.run_forever, name="node", daemon=True).start()

    def check(self) -> None:
        """Raise the error, if there was one, that has made this stop taking reports."""
        if self._failure.done():
            self._failure.result()

    def refusals(self) -> list[str]:
        return [uplink.refusal for uplink, _ in list(self._uplinks.values()) if uplink.refusal]

    def wait_for_ranks(self, seconds: float) -> None:
        """Read all that the ranks have written, and wait for those that have not hung up."""
        self._wait(lambda: not self._connections, seconds)

    def wait_for_commit(self, seconds: float) -> float:
        """Give an auditor that listens time to commit all. Return how long it failed to."""

        def settled() -> bool:
            queues = (uplink.queue for uplink, _ in self._uplinks.values())
            return all(queue.all_committed or queue.auditor_away for queue in queues)

        return 0 if self._wait(settled, seconds) else max(0, seconds)

    def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        async def wait() -> bool:
            self._accept()
            for connection in list(self._connections):
                connection.read()
            deadline = time.monotonic() + seconds
            while not condition() and time.monotonic() < deadline:
                await asyncio.sleep(_LOOK_SECONDS)
            return condition()

        held = asyncio.run_coroutine_threadsafe(wait(), self._loop).result()
        self.check()
        return held

    def _accept(self) -> None:
        while True:
            try:
                connected, _ = self._listener.accept()
            except OSError:
                return
            self._serve(connected)

    def _serve(self, connected: socket.socket) -> None:
        rank, source = Rank(), None

        def take(payload: bytes) -> None:
            nonlocal source
            bundle = Bundle.FromString(payload)
            if source is None:
                rank.CopyFrom(bundle.batches[0].rank)
                queue = self._uplink(bundle.note.auditor, rank).queue
                source = Source(queue, connection.send, is_rank=True)
            # The queue changes the bundle that it is given.
            ticket = source.add(Bundle.FromString(payload), time.monotonic())
            self._inbox.take(rank, bundle, ticket)

        def end() -> None:
            self._connections.discard(connection)
            if source is not None:
                if held := self._inbox.held_by(rank):  # It did not live to withdraw them.
                    take(Bundle(batches=[Batch(findings=held)]).SerializeToString())
                self._inbox.see_off(rank)
                source.close(time.monotonic())

        connection = Connection(connected, take, end)
        self._connections.add(connection)

    def _uplink(self, auditor: str, rank: Rank) -> Uplink:
        key = (auditor, rank.run_id)
        if key not in self._uplinks:
            uplink = Uplink(partial(self._router, *key))
            # An embedded auditor is this wrapper's alone.
            place = {"auditor": auditor, "run_id": rank.run_id, "host": rank.host}
            sharing = Sharing(uplink.queue, **place) if auditor else None
            self._uplinks[key] = (uplink, self._loop.create_task(self._run(key, uplink, sharing)))
        return self._uplinks[key][0]

    async def _run(self, key: tuple[str, str], uplink: Uplink, sharing: Sharing | None) -> None:
        try:
            await uplink.run(sharing)
        except Exception as error:
            self._fail(self._loop, {"exception": error})
        finally:
            del self._uplinks[key]
            if sharing is not None:
                sharing.close()

    def _fail(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Hang up on the ranks, which then report by themselves or keep their findings."""
        # The loop also tells of tasks that nobody awaited, as gRPC's are after a broken stream.
        if "future" in context or "exception" not in context or self._failure.done():
            return
        self._failure.set_exception(context["exception"])
        loop.remove_reader(self._listener)
        self._listener.close()
        for connection in list(self._connections):
            connection.close()
