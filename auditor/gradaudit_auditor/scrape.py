"""Serves `/metrics` over HTTP, from threads of its own."""

import asyncio
import concurrent.futures
import contextlib
import socket
import socketserver
import threading
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from gradaudit_auditor.access import Access, Endpoint
from gradaudit_auditor.ingest.auditor import Auditor
from gradaudit_auditor.metrics import collect

_TIMEOUT_SECONDS = 10


class _OnLoop(Collector):
    def __init__(self, auditor: Auditor) -> None:
        self._auditor = auditor
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterable[Metric]:
        async def snapshot() -> list[Metric]:
            return collect(self._auditor)

        return asyncio.run_coroutine_threadsafe(snapshot(), self._loop).result(_TIMEOUT_SECONDS)


class MetricsServer(socketserver.ThreadingTCPServer):
    """With `access`, a scrape needs TLS and the reading token."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, endpoint: Endpoint, auditor: Auditor, access: Access | None) -> None:
        self.address_family = endpoint.family
        self.access = access
        self.registry = CollectorRegistry()
        self.registry.register(_OnLoop(auditor))
        ProcessCollector(registry=self.registry)
        try:
            super().__init__((endpoint.host, endpoint.port), _Handler)
        except OSError as error:
            raise endpoint.unavailable(error) from None
        self.address = endpoint.with_port(self.server_address[1])
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:  # As for gRPC, `[::]` takes in IPv4.
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = super().get_request()
        if self.access is not None and self.access.tls is not None:
            # The handshake then happens on the connection's own thread.
            connection = self.access.tls.wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            )
        return connection, address

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = _TIMEOUT_SECONDS

    def handle(self) -> None:
        with contextlib.suppress(OSError):
            super().handle()

    def do_GET(self) -> None:
        access = self.server.access
        if self.path.partition("?")[0] != "/metrics":
            self._reply(404, b"metrics are at /metrics\n")
        elif access and not access.allows(self.headers.get("Authorization", ""), reading=True):
            self._reply(401, b"a scrape needs the reading token\n")
        else:
            try:
                self._reply(200, generate_latest(self.server.registry))
            except concurrent.futures.TimeoutError:
                self._reply(503, b"the auditor is too busy to answer\n")

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are too frequent to log."""

    def _reply(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
