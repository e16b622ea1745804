"""Who may report and who may read, and where an auditor may listen."""

import hmac
import ipaddress
import os
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from gradaudit_auditor.config import ServerConfig
from gradaudit_auditor.errors import AuditorError


@dataclass(frozen=True, slots=True)
class Endpoint:
    host: str
    port: int
    family: socket.AddressFamily
    loopback: bool

    @classmethod
    def parse(cls, address: str) -> "Endpoint":
        host, separator, port = address.rpartition(":")
        if not (separator and port.isascii() and port.isdigit() and int(port) < 65536):
            raise AuditorError(f"{address!r} is not an address: give HOST:PORT")
        host = host.removeprefix("[").removesuffix("]") or "0.0.0.0"
        try:
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise AuditorError(f"cannot listen on {address}: the name does not resolve") from None
        # Bind the address that was judged, so that the name cannot resolve otherwise later.
        family, *_, (ip, *_) = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if ip == "::" and not socket.has_dualstack_ipv6():  # Then IPv4 is all there is.
            family, ip = socket.AF_INET, "0.0.0.0"
        return cls(str(ip), int(port), family, ipaddress.ip_address(ip).is_loopback)

    def with_port(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"

    def __str__(self) -> str:
        return self.with_port(self.port)

    def unavailable(self, error: OSError) -> AuditorError:
        reason = os.strerror(error.errno).lower() if error.errno else str(error)
        return AuditorError(f"cannot listen on {self}: {reason}")


class Access:
    """Checks the settings as it is built, and then each call's token."""

    def __init__(self, config: ServerConfig) -> None:
        if config.report_token and config.report_token == config.read_token:
            raise AuditorError("the reporting token and the reading token must differ")
        self._config = config
        self._report = config.report_token.encode()
        # With one token only, reading is not left open.
        self._read = config.read_token.encode() or self._report
        self.tls = load_tls(config.tls_cert, config.tls_key)

    def check_exposure(self, endpoint: Endpoint) -> None:
        config = self._config
        needs = {
            "TLS": self.tls,
            "a reporting token": config.report_token,
            "a reading token": config.read_token,
        }
        missing = [name for name, present in needs.items() if not present]
        if missing and not endpoint.loopback and not config.insecure:
            raise AuditorError(
                f"refusing to listen on {endpoint}, which is not loopback, without"
                f" {' and '.join(missing)}: set them up, or pass --insecure"
            )

    def server_credentials(self) -> grpc.ServerCredentials | None:
        cert, key = self._config.tls_cert, self._config.tls_key
        if not (cert and key):
            return None
        return grpc.ssl_server_credentials([(Path(key).read_bytes(), Path(cert).read_bytes())])

    def refusal(self, context: Any, *, reading: bool) -> tuple[grpc.StatusCode, str] | None:
        if not (self._read if reading else self._report):
            return None
        headers = (v for key, v in context.invocation_metadata() or () if key == "authorization")
        header = next(headers, "")
        if self.allows(header, reading=reading):
            return None
        purpose = "reading" if reading else "reporting"
        variable = "GRADAUDIT_READ_TOKEN" if reading else "GRADAUDIT_TOKEN"
        if not header:
            return grpc.StatusCode.UNAUTHENTICATED, f"{purpose} needs a token: set {variable}"
        if self._report and self._read and self.allows(header, reading=not reading):
            return (
                grpc.StatusCode.PERMISSION_DENIED,
                f"this token is not for {purpose}: set {variable}",
            )
        return grpc.StatusCode.UNAUTHENTICATED, f"the token is wrong: check {variable}"

    def allows(self, header: str, *, reading: bool) -> bool:
        token = self._read if reading else self._report
        offered = header.encode(errors="replace")
        return not token or hmac.compare_digest(offered, b"Bearer " + token)


def load_tls(cert: str | None, key: str | None) -> ssl.SSLContext | None:
    if not (cert or key):
        return None
    if not (cert and key):
        raise AuditorError("TLS needs both a certificate and its key")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        for path in (cert, key):
            Path(path).read_bytes()
        context.load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise AuditorError(
            f"{cert} and {key} are not a PEM certificate and its unencrypted key"
        ) from None
    except OSError as error:
        raise AuditorError(f"cannot read {error.filename}: {error.strerror}") from None
    return context
