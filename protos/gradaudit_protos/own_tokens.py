"""The tokens that `gradaudit serve` makes when given none, where its user's clients find them.

They are for one auditor on loopback, so they are never sent to any other address.
"""

import ipaddress
import os
import socket
from pathlib import Path
from typing import Literal

Purpose = Literal["report", "read"]


def token_file(port: int, purpose: Purpose) -> Path:
    """Its name has the host's, since the machines of a cluster share a home folder."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "gradaudit", f"{socket.gethostname()}-{port}.{purpose}-token")


def own_token(address: str, purpose: Purpose) -> str:
    """Return the token of this user's auditor at HOST:PORT, or an empty string."""
    host, _, port = address.rpartition(":")
    try:
        token = token_file(int(port), purpose).read_text().strip()
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
        local = all(ipaddress.ip_address(each[4][0]).is_loopback for each in found)
    except (OSError, ValueError):
        return ""
    return token if local and token.isascii() and token.isprintable() else ""
