"""Stands between agents and an auditor, knowing only one release's messages and RPCs."""

import contextlib
import io
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from gradaudit_protos.connect import Credentials


class Request(NamedTuple):
    method: str
    # Equal for the requests of one stream.
    call: int
    payload: bytes


def dump_requests(requests: Iterable[Request]) -> bytes:
    return b"".join(
        f"{method} {call} {len(payload)}\n".encode() + payload for method, call, payload in requests
    )


def load_requests(data: bytes) -> Iterator[Request]:
    file = io.BytesIO(data)
    while header := file.readline().decode():
        method, call, size = header.split()
        yield Request(method, int(call), file.read(int(size)))


@contextlib.contextmanager
def relay(descriptors: FileDescriptorSet, auditor: str) -> Iterator[tuple[str, list[Request]]]:
    """Yield an address that leads to `auditor`, and the requests that have passed.

    Fields that the descriptors lack are dropped in both directions, and other RPCs are refused.
    """
    pool = descriptor_pool.DescriptorPool()
    for file in descriptors.file:
        pool.Add(file)
    requests: list[Request] = []
    calls = itertools.count()

    def known_part(message_type, payload: bytes) -> bytes:
        message = message_factory.GetMessageClass(message_type).FromString(payload)
        message.DiscardUnknownFields()
        return message.SerializeToString()

    def handler(method):
        def forward(incoming, context):
            call = next(calls)

            def outgoing():
                with contextlib.suppress(grpc.RpcError):  # The rank died.
                    for payload in incoming:
                        request = Request(method.name, call, known_part(method.input_type, payload))
                        requests.append(request)
                        yield request.payload

            path = f"/{method.containing_service.full_name}/{method.name}"
            try:
                for answer in channel.stream_stream(path)(outgoing()):
                    yield known_part(method.output_type, answer)
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        # On the wire, a single request or answer is a stream of one.
        return grpc.stream_stream_rpc_method_handler(forward)

    server = grpc.server(ThreadPoolExecutor(16))
    server.add_generic_rpc_handlers(
        [
            grpc.method_handlers_generic_handler(
                service.full_name, {method.name: handler(method) for method in service.methods}
            )
            for file in descriptors.file
            for service in pool.FindFileByName(file.name).services_by_name.values()
        ]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    with Credentials().open_channel(auditor) as channel:
        server.start()
        try:
            yield f"127.0.0.1:{port}", requests
        finally:
            server.stop(None).wait()
