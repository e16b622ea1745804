"""How a client reaches an auditor: which one, over what channel, with what token."""

import os
import random
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from gradaudit_protos.own_tokens import Purpose, own_token

if TYPE_CHECKING:
    import grpc

KEEPALIVE_MS = 60_000
# About as many TLS handshakes as an auditor makes.
_CONNECTIONS_PER_SECOND = 500
_LONGEST_PAUSE = 30.0

_CHANNEL_OPTIONS = (
    # Clusters often set proxy variables for downloads; an auditor is never behind them.
    ("grpc.enable_http_proxy", 0),
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
    # Otherwise a new channel inherits the reconnect backoff of the one it replaces.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", 64 << 20),
)

_TLS_WORDS = ("ssl_", "ssl routines", "tls handshake", "certificate", "peer name", "verification")


@dataclass(frozen=True, kw_only=True, slots=True)
class Credentials:
    """A token and the authority that signed the auditor's certificate. Both are optional."""

    token: str = field(default="", repr=False)
    # A PEM file, or `system` for the default roots. Empty means no TLS.
    tls_ca: str = ""
    # With no `token`: which of those to look for that this user's own auditor has made.
    purpose: Purpose | None = None

    @classmethod
    def from_env(
        cls, env: Mapping[str, str] = os.environ, *, reading: bool = False
    ) -> "Credentials":
        """Read the reporting token, or with `reading` the token for queries if there is one."""
        token = read_secret("GRADAUDIT_READ_TOKEN", env) if reading else ""
        return cls(
            token=token or read_secret("GRADAUDIT_TOKEN", env),
            tls_ca=env.get("GRADAUDIT_TLS_CA", ""),
            purpose="read" if reading else "report",
        )

    def metadata(self, address: str) -> tuple[tuple[str, str], ...]:
        """The headers for a call to this auditor."""
        token = self.token or (self.purpose and own_token(address, self.purpose))
        return (("authorization", f"Bearer {token}"),) if token else ()

    def open_channel(self, address: str) -> "grpc.Channel":
        # Only now, since it reads its settings from the environment as it is imported.
        import grpc

        if not self.tls_ca:
            return grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        return grpc.secure_channel(address, self._tls(), _CHANNEL_OPTIONS)

    def open_async_channel(self, address: str) -> "grpc.aio.Channel":
        import grpc

        if not self.tls_ca:
            return grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        return grpc.aio.secure_channel(address, self._tls(), _CHANNEL_OPTIONS)

    def _tls(self) -> "grpc.ChannelCredentials":
        import grpc

        authority = Path(os.path.expanduser(self.tls_ca))
        roots = None if self.tls_ca.lower() == "system" else authority.read_bytes()
        return grpc.ssl_channel_credentials(roots)

    def refusal(self, code: "grpc.StatusCode", details: str) -> str:
        """Say why a stream of reports ended. Empty if trying again is likely to help."""
        if code.name == "UNAVAILABLE":
            return self.tls_mismatch(details) or ""
        if code.name == "UNIMPLEMENTED":
            return "it is of an older release than this job, or no gradaudit auditor"
        return "" if code.name in ("OK", "CANCELLED") else details or code.name

    def tls_mismatch(self, details: str) -> str | None:
        """gRPC calls these UNAVAILABLE, like an outage, though waiting will not cure them."""
        text = details.lower()
        if self.tls_ca and any(word in text for word in _TLS_WORDS):
            return (
                "the TLS handshake failed; check GRADAUDIT_TLS_CA and the host name, and that the"
                " certificate has not expired"
            )
        return None


class Backoff:
    """Random pauses between attempts to connect, so that a job's streams do not come at once."""

    def __init__(self) -> None:
        self._random = random.Random()  # The script owns the global generator.
        self._failures = 0

    def pause(self, streams: float, lasted: float) -> float:
        """Seconds to wait, in a job of so many streams, after one that was open for `lasted`."""
        self._failures = 1 if lasted > _LONGEST_PAUSE else self._failures + 1
        longest = max(streams / _CONNECTIONS_PER_SECOND, min(self._failures, 4))
        return self._random.uniform(0.1, min(longest, _LONGEST_PAUSE))


def read_secret(name: str, env: Mapping[str, str] = os.environ) -> str:
    """Return the variable `name`, or the contents of the file that `name`_FILE points to."""
    path = os.path.expanduser(env.get(f"{name}_FILE", ""))
    secret = (Path(path).read_text(encoding="utf-8-sig") if path else env.get(name, "")).strip()
    if path and not secret:
        raise ValueError(f"the token file {path} is empty")
    if not (secret.isascii() and secret.isprintable()):
        raise ValueError(f"{name} must be one line of printable ASCII")
    return secret


def auditor_for(addresses: str, run_id: str) -> str:
    """Choose from a comma-separated list, so that all ranks of a run choose the same auditor."""
    choices = sorted(address.strip() for address in addresses.split(",") if address.strip())
    return choices[zlib.crc32(run_id.encode()) % len(choices)]
