"""The auditor as a process: it listens, reports its addresses, and ends on a signal."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from gradaudit_auditor.config import Limits, ServerConfig

__all__ = ["Addresses", "Limits", "ServerConfig", "serve"]


@dataclass(frozen=True, slots=True)
class Addresses:
    """Where the auditor listens, as HOST:PORT with the ports that were bound."""

    listen: str
    metrics: str | None


def serve(
    config: ServerConfig,
    on_ready: Callable[[Addresses], None] | None = None,
    *,
    stop: threading.Event | None = None,
) -> None:
    """Serve until `stop` is set or, on the main thread, until SIGTERM or SIGINT.

    Raises `AuditorError` if the auditor cannot start.
    """
    raise NotImplementedError
