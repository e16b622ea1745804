"""The auditor as a process: it listens, reports its addresses, and ends on a signal."""

import asyncio
import contextlib
import gc
import resource
import signal
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc

from gradaudit_auditor.access import Access, Endpoint
from gradaudit_auditor.config import Limits, ServerConfig
from gradaudit_auditor.errors import AuditorError
from gradaudit_auditor.ingest import service as ingest
from gradaudit_auditor.ingest.auditor import Auditor
from gradaudit_auditor.ingest.worker import Worker
from gradaudit_auditor.queries import service as query
from gradaudit_auditor.queries.database import DatabaseQueries
from gradaudit_auditor.store.writer import Store
from gradaudit_protos.connect import KEEPALIVE_MS
from gradaudit_protos.v1.query_pb2_grpc import add_QueryServicer_to_server

__all__ = ["Addresses", "Limits", "ServerConfig", "serve"]

_STOP_SECONDS = 2
_HEALTH_SECONDS = 2


@dataclass(frozen=True, slots=True)
class Addresses:
    """Where the auditor listens, as HOST:PORT with the ports that were bound."""

    listen: str
    metrics: str | None
    metrics_scheme: str = "http"


def serve(
    config: ServerConfig,
    on_ready: Callable[[Addresses], None] | None = None,
    *,
    stop: threading.Event | None = None,
    clock: Callable[[], float] = time.time,
) -> None:
    """Serve until `stop` is set or, on the main thread, until SIGTERM or SIGINT.

    Raises `AuditorError` if the auditor cannot start.
    """
    asyncio.run(_serve(config, on_ready, stop or threading.Event(), clock))


async def _serve(
    config: ServerConfig,
    on_ready: Callable[[Addresses], None] | None,
    stop: threading.Event,
    clock: Callable[[], float],
) -> None:
    access = Access(config)
    listen = Endpoint.parse(config.listen)
    metrics = Endpoint.parse(config.metrics) if config.metrics else None
    for endpoint in filter(None, (listen, metrics)):
        access.check_exposure(endpoint)
        _probe(endpoint)
    if threading.current_thread() is threading.main_thread():
        _take_over_process(stop)

    async with contextlib.AsyncExitStack() as stack:
        auditor = Auditor(Store(config.db, f"{socket.gethostname()}:{listen.port}"), config, clock)
        stack.push_async_callback(auditor.stop, _STOP_SECONDS)
        await auditor.start()
        metrics_address, guarded = None, False
        if metrics is not None:
            from gradaudit_auditor.scrape import MetricsServer

            guarded = not (metrics.loopback or config.insecure)
            scrapes = MetricsServer(metrics, auditor, access if guarded else None)
            stack.callback(scrapes.close)
            metrics_address = scrapes.address

        server = grpc.aio.server(options=_options(config.limits))
        server.add_generic_rpc_handlers([ingest.IngestService(auditor, access).handler()])
        queries = query.QueryService(
            DatabaseQueries(config.db), access, auditor.acknowledge, auditor.query_worker
        )
        stack.callback(queries.close)
        add_QueryServicer_to_server(queries, server)
        health = _add_health_and_reflection(server)
        port = _bind(server, listen, access.server_credentials())
        await server.start()
        stack.push_async_callback(server.stop, None)
        await _set_health(health, serving=True)
        if on_ready is not None:
            scheme = "https" if guarded else "http"
            on_ready(Addresses(listen.with_port(port), metrics_address, scheme))

        waiter = Worker("gradaudit-stop")
        stack.callback(waiter.close)
        serving = True
        while not await waiter.run(partial(stop.wait, _HEALTH_SECONDS)):
            if serving != auditor.health.store_up:
                serving = not serving
                await _set_health(health, serving=serving)


def _options(limits: Limits) -> list[tuple[str, int]]:
    return [
        # Otherwise a second auditor on the same port silently takes half the ranks.
        ("grpc.so_reuseport", 0),
        ("grpc.max_receive_message_length", limits.message_bytes),
        ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 6),
        ("grpc.keepalive_permit_without_calls", 1),
        # Frees the streams of hosts that vanished.
        ("grpc.keepalive_time_ms", 2 * KEEPALIVE_MS),
        ("grpc.keepalive_timeout_ms", KEEPALIVE_MS),
        # Batches are small, and probing the bandwidth would cost a ping for each.
        ("grpc.http2.bdp_probe", 0),
        # Each of these saves some kilobytes of buffers and records for every stream.
        ("grpc.tsi.max_frame_size", 1024),
        ("grpc.experimental.tcp_read_chunk_size", 512),
        ("grpc.experimental.tcp_max_read_buffer_size", 4096),
        ("grpc.enable_channelz", 0),
        # By default, calls beyond the first thousand of a reconnecting world are cancelled.
        ("grpc.server.max_pending_requests", 2 * limits.ranks + 1000),
        ("grpc.server.max_pending_requests_hard_limit", 2 * limits.ranks + 3000),
        # A call that has waited this long is dropped, and its rank is never told. On a busy host a
        # whole world takes minutes to accept.
        ("grpc.server_max_unrequested_time_in_server", 86_400),
    ]


def _probe(endpoint: Endpoint) -> None:
    """gRPC logs why it cannot bind, and raises an error that does not say."""
    try:
        socket.create_server((endpoint.host, endpoint.port), family=endpoint.family).close()
    except OSError as error:
        raise endpoint.unavailable(error) from None


def _bind(
    server: grpc.aio.Server, endpoint: Endpoint, credentials: grpc.ServerCredentials | None
) -> int:
    try:
        if credentials is None:
            return server.add_insecure_port(str(endpoint))
        return server.add_secure_port(str(endpoint), credentials)
    except RuntimeError:
        raise AuditorError(f"cannot listen on {endpoint}: address already in use") from None


def _take_over_process(stop: threading.Event) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    # Each node has a socket.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Streams are many and long-lived, and scanning them is what makes the loop pause.
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)


def _add_health_and_reflection(server: grpc.aio.Server) -> Any:
    """Both come with the `server` extra, and an embedded auditor does without them."""
    try:
        from grpc_health.v1 import health, health_pb2_grpc
        from grpc_reflection.v1alpha import reflection
    except Exception:
        # Their stubs may also refuse the protobuf that a training stack pins.
        return None
    servicer = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    names = (ingest.SERVICE, query.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    return servicer


async def _set_health(servicer: Any, *, serving: bool) -> None:
    """The server as a whole stays healthy without its database: a restart would not help."""
    if servicer is not None:
        from grpc_health.v1.health_pb2 import HealthCheckResponse

        status = HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING
        for name in (ingest.SERVICE, query.SERVICE):
            await servicer.set(name, status)
