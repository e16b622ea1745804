"""The pages as a process: where it may listen, and until when."""

import errno
import gc
import secrets
import signal
import socket
import sys
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import uvicorn

from gradaudit_auditor.access import Endpoint, load_tls
from gradaudit_cli.errors import Failure
from gradaudit_cli.render.text import say
from gradaudit_cli.source import Source
from gradaudit_cli.ui.app import make_app
from gradaudit_cli.ui.gate import Gate

_STOP_SECONDS = 2


@dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    listen: str
    # Take another port if that one is in use.
    any_port: bool = False
    ui_url: str = ""
    token: str = field(default="", repr=False)
    tls_cert: str | None = None
    tls_key: str | None = None
    insecure: bool = False


def guarded_pages(source: Source, settings: Settings) -> Gate:
    """The pages, behind what their address calls for."""
    endpoint, tls = Endpoint.parse(settings.listen), load_tls(settings.tls_cert, settings.tls_key)
    needs = {"TLS": tls, "GRADAUDIT_READ_TOKEN": settings.token}
    missing = [name for name, present in needs.items() if not present]
    if missing and not (endpoint.loopback or settings.insecure):
        raise Failure(
            f"refusing to listen on {endpoint}, which is not loopback, without"
            f" {' and '.join(missing)}: set them up, use an SSH tunnel, or pass --insecure"
        )
    public = urlsplit(settings.ui_url)
    names = {public.hostname, urlsplit(f"//{settings.listen}").hostname}
    return Gate(
        app=make_app(source),
        hosts=frozenset(filter(None, names)) if endpoint.loopback else None,
        reading_token=settings.token,
        # Off loopback it would end up in a service's log.
        own_token=secrets.token_hex(24) if endpoint.loopback and not settings.insecure else "",
        prefix=public.path.rstrip("/"),
    )


def serve(source: Source, settings: Settings) -> None:
    """Until SIGINT or SIGTERM."""
    endpoint, gate = Endpoint.parse(settings.listen), guarded_pages(source, settings)
    config = uvicorn.Config(
        gate,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        log_level="error",
        lifespan="off",
        ws="none",
        server_header=False,
        timeout_graceful_shutdown=_STOP_SECONDS,
    )
    with _listen(endpoint, settings.any_port) as listener:
        # uvicorn raises the signal again once it has stopped.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        gc.freeze()
        address = endpoint.with_port(listener.getsockname()[1])
        login = gate.own_token and f"?token={gate.own_token}"
        lines = [f"serving pages on {'https' if settings.tls_cert else 'http'}://{address}/{login}"]
        if settings.ui_url:
            lines.append(f"through the proxy, open {settings.ui_url}{login}")
        say(*lines)
        uvicorn.Server(config).run([listener])


def _listen(endpoint: Endpoint, any_port: bool) -> socket.socket:
    def bind(port: int) -> socket.socket:
        both = endpoint.host == "::"
        return socket.create_server(
            (endpoint.host, port), family=endpoint.family, dualstack_ipv6=both
        )

    try:
        return bind(endpoint.port)
    except OSError as error:
        if any_port and error.errno == errno.EADDRINUSE:
            return bind(0)
        raise endpoint.unavailable(error) from None
