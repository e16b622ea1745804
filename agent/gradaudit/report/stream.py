"""One gRPC stream to an auditor. No call here blocks, whatever the auditor does."""

import queue
import threading
from collections.abc import Callable

import grpc

from gradaudit_protos.connect import Credentials
from gradaudit_protos.v1.ingest_pb2 import Ack, Batch
from gradaudit_protos.v1.ingest_pb2_grpc import IngestStub


class Stream:
    def __init__(
        self,
        address: str,
        credentials: Credentials,
        on_ack: Callable[[Ack], None],
        on_end: Callable[[], None],
    ) -> None:
        self.ended = False
        # Why the auditor would not have this stream, where trying again is unlikely to help.
        self.refusal = ""
        self._credentials = credentials
        self._batches: queue.SimpleQueue[Batch | None] = queue.SimpleQueue()
        self._channel = credentials.open_channel(address)
        self._call = IngestStub(self._channel).Report(
            iter(self._batches.get, None), metadata=credentials.metadata()
        )
        self._reader = threading.Thread(
            target=self._read, args=(on_ack, on_end), name="gradaudit-acks", daemon=True
        )
        self._reader.start()

    @property
    def backlog(self) -> int:
        return self._batches.qsize()

    def send(self, batch: Batch) -> None:
        self._batches.put(batch)

    def close(self) -> None:
        self._batches.put(None)
        self._call.cancel()
        self._channel.close()
        self._reader.join(0.2)

    def _read(self, on_ack: Callable[[Ack], None], on_end: Callable[[], None]) -> None:
        try:
            for ack in self._call:
                on_ack(ack)
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                self.refusal = self._credentials.tls_mismatch(error.details() or "") or ""
            elif error.code() is not grpc.StatusCode.CANCELLED:
                self.refusal = error.details() or error.code().name
        finally:
            self.ended = True
            on_end()
