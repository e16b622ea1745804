"""How a client reaches an auditor: which one, over what channel, with what token."""

import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import grpc

KEEPALIVE_MS = 60_000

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

    @classmethod
    def from_env(
        cls, env: Mapping[str, str] = os.environ, *, reading: bool = False
    ) -> "Credentials":
        """Read the reporting token, or with `reading` the token for queries if there is one."""
        token = read_secret("GRADAUDIT_READ_TOKEN", env) if reading else ""
        return cls(
            token=token or read_secret("GRADAUDIT_TOKEN", env),
            tls_ca=env.get("GRADAUDIT_TLS_CA", ""),
        )

    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    def open_channel(self, address: str) -> "grpc.Channel":
        # Only now, since it reads its settings from the environment as it is imported.
        import grpc

        if not self.tls_ca:
            return grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        authority = Path(os.path.expanduser(self.tls_ca))
        roots = None if self.tls_ca.lower() == "system" else authority.read_bytes()
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(roots), _CHANNEL_OPTIONS)

    def tls_mismatch(self, details: str) -> str | None:
        """gRPC calls these UNAVAILABLE, like an outage, though waiting will not cure them."""
        text = details.lower()
        if self.tls_ca and any(word in text for word in _TLS_WORDS):
            return (
                "the TLS handshake failed; check GRADAUDIT_TLS_CA and the host name, and that the"
                " certificate has not expired"
            )
        return None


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
