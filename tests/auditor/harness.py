"""Real auditors, in a thread or a process, and clients for them."""

import json
import queue
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from prometheus_client.parser import text_string_to_metric_families

from gradaudit_auditor.queries import open_auditor
from gradaudit_auditor.server import Addresses, ServerConfig, serve
from gradaudit_protos.connect import Credentials
from gradaudit_protos.v1.ingest_pb2 import Ack, Batch, Bundle, RunEnd
from gradaudit_protos.v1.ingest_pb2_grpc import IngestStub

T = TypeVar("T")
PATIENCE = 30

_DAEMON = """
import json, sys
from gradaudit_auditor.server import ServerConfig, serve
serve(ServerConfig(**json.loads(sys.argv[1])), lambda at: print(at.listen, at.metrics, flush=True))
"""


def wait_for(condition: Callable[[], T]) -> T:
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


class Stream:
    """A `Stream` call. A batch that is sent on it is a bundle of its own, from one rank."""

    def __init__(self, stub: IngestStub, metadata: Any = ()) -> None:
        self._outgoing: queue.SimpleQueue[Bundle | None] = queue.SimpleQueue()
        self.call = stub.Stream(iter(self._outgoing.get, None), metadata=metadata, timeout=120)
        self._numbered: list[Batch] = []
        self._committed = 0

    def send(self, batch: Batch) -> "Stream":
        bundle = Bundle(batches=[batch])
        if batch.findings or batch.goodbye:
            self._numbered.append(batch)
            bundle.number = len(self._numbered)
        return self.send_bundle(bundle)

    def send_bundle(self, bundle: Bundle) -> "Stream":
        self._outgoing.put(bundle)
        return self

    def ack(self) -> Ack:
        """Wait for the next commit, and return what it covers."""
        return next(self._acks())

    def finish(self) -> list[Ack]:
        self._outgoing.put(None)
        return list(self._acks())

    def _acks(self) -> Iterator[Ack]:
        for receipt in self.call:
            if batches := self._numbered[self._committed : receipt.committed]:
                self._committed = receipt.committed
                revisions = {each.id: each.revision for batch in batches for each in batch.findings}
                yield Ack(committed=revisions, goodbye=batches[-1].goodbye)

    def abandon(self) -> None:
        self.call.cancel()
        self._outgoing.put(None)


class Client:
    def __init__(self, addresses: Addresses, credentials: Credentials | None = None) -> None:
        credentials = credentials or Credentials()
        self.addresses = addresses
        self.channel = credentials.open_channel(addresses.listen)
        self.stub = IngestStub(self.channel)
        self.queries = open_auditor(addresses.listen, credentials, timeout=PATIENCE)
        self._metadata = credentials.metadata(addresses.listen)
        self._streams: list[Stream] = []

    def stream(self, first: Batch | None = None) -> Stream:
        self._streams.append(Stream(self.stub, self._metadata))
        return self._streams[-1].send(first) if first else self._streams[-1]

    def deliver(self, batch: Batch) -> Ack:
        return self.stub.Deliver(batch, metadata=self._metadata, timeout=PATIENCE)

    def end(self, run_id: str = "run", **fields: Any) -> None:
        self.stub.EndRun(RunEnd(run_id=run_id, **fields), metadata=self._metadata, timeout=PATIENCE)

    def incidents(self, **filters: Any) -> list[dict[str, Any]]:
        return list(self.queries.all_incidents(**filters))

    def scrape(self) -> str:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.addresses.metrics}/metrics", timeout=PATIENCE) as answer:
            return answer.read().decode()

    def metric(self, name: str, **labels: str) -> float | None:
        families = text_string_to_metric_families(self.scrape())
        values = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"gradaudit_{name}" and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    def close(self) -> None:
        for stream in self._streams:
            stream.abandon()
        self.queries.close()
        self.channel.close()


class ThreadAuditor(Client):
    """Its clock can be set ahead with `skew`."""

    def __init__(self, db: str, credentials: Credentials | None = None, **config: Any) -> None:
        self.skew = 0.0
        self._stop = threading.Event()
        ready: queue.SimpleQueue[Addresses | Exception] = queue.SimpleQueue()
        settings = ServerConfig(**{"db": db, "metrics": "127.0.0.1:0", **config})

        def run() -> None:
            try:
                serve(settings, ready.put, stop=self._stop, clock=lambda: time.time() + self.skew)
            except Exception as error:
                ready.put(error)

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()
        addresses = ready.get(timeout=PATIENCE)
        if isinstance(addresses, Exception):
            raise addresses
        super().__init__(addresses, credentials)

    def close(self) -> None:
        super().close()
        self._stop.set()
        self._thread.join(PATIENCE)
        assert not self._thread.is_alive()


class ProcessAuditor(Client):
    def __init__(self, db: str, prelude: str = "", **config: Any) -> None:
        settings = json.dumps({"db": db, "metrics": "127.0.0.1:0", **config})
        self.process = subprocess.Popen(
            [sys.executable, "-c", prelude + _DAEMON, settings], stdout=subprocess.PIPE, text=True
        )
        assert self.process.stdout is not None
        with self.process.stdout as output:
            super().__init__(Addresses(*output.readline().split()))

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        super().close()


def closing_all(make: Callable[..., Client]) -> Iterator[Callable[..., Any]]:
    """The body of a fixture that starts auditors, and stops them after the test."""
    started: list[Client] = []

    def start(*args: Any, **config: Any) -> Client:
        started.append(make(*args, **config))
        return started[-1]

    yield start
    for auditor in started:
        auditor.close()
