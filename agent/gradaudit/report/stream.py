"""A rank's own gRPC stream to an auditor, for when it has no wrapper. No call here blocks."""

import os
import queue
import threading
from collections.abc import Callable

# gRPC reads this as it is imported. With fork support on, a forked DataLoader worker hangs; unset,
# gRPC logs at every fork.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

import grpc

from gradaudit.report.line import Line
from gradaudit_protos.connect import Credentials
from gradaudit_protos.v1.ingest_pb2 import Bundle, Receipt
from gradaudit_protos.v1.ingest_pb2_grpc import IngestStub


class Stream(Line):
    def __init__(self, address: str, credentials: Credentials, wake: Callable[[], None]) -> None:
        """`wake` is called from another thread, after each answer and at the stream's end."""
        super().__init__()
        self._credentials = credentials
        self._bundles: queue.SimpleQueue[Bundle | None] = queue.SimpleQueue()
        self._channel = credentials.open_channel(address)
        self._call = IngestStub(self._channel).Stream(
            iter(self._bundles.get, None), metadata=credentials.metadata(address)
        )
        self._reader = threading.Thread(
            target=self._read, args=(wake,), name="gradaudit-receipts", daemon=True
        )
        self._reader.start()

    @property
    def backlog(self) -> int:
        return self._bundles.qsize()

    def send(self, bundle: Bundle) -> None:
        self._bundles.put(bundle)

    def close(self) -> None:
        self._bundles.put(None)
        self._call.cancel()
        self._channel.close()
        self._reader.join(0.2)

    def _read(self, wake: Callable[[], None]) -> None:
        receipt: Receipt
        try:
            for receipt in self._call:
                self.receipt = receipt
                wake()
        except grpc.RpcError as error:
            self.refusal = self._credentials.refusal(error.code(), error.details() or "")
        finally:
            self.ended = True
            wake()
