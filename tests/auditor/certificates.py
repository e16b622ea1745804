"""A certificate for 127.0.0.1, which is also its own authority."""

import subprocess
from pathlib import Path

_REQUEST = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
    " -subj /CN=auditor -addext subjectAltName=IP:127.0.0.1"
)


def self_signed(folder: Path) -> tuple[str, str]:
    """The paths of the certificate and of its key."""
    cert, key = str(folder / "tls.crt"), str(folder / "tls.key")
    subprocess.run(
        [*_REQUEST.split(), "-out", cert, "-keyout", key], check=True, capture_output=True
    )
    return cert, key
