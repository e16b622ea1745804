"""System programs and network namespaces for the tests of deploy/."""

import contextlib
import os
import shutil
import subprocess
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import pytest

from cli.harness import PATIENCE_SECONDS, ROOT, environment

DEPLOY = ROOT / "deploy"


def unavailable(reason: str) -> NoReturn:
    """CI installs everything, so there a test that cannot run is a failure."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def program(*names: str) -> str:
    """The path of a program, under any of its names."""
    found = next(filter(None, map(shutil.which, names)), None)
    return found or unavailable(f"{names[0]} is not installed")


def check(*command: object, cwd: Path | None = None, **env: str) -> str:
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment(**env),
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def adapted(original: Path, folder: Path, replacements: dict[str, str]) -> Path:
    """Copy a shipped file into `folder`, changing only what is particular to a site."""
    text = original.read_text()
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    (folder / original.name).write_text(text)
    return folder / original.name


def make_secrets(folder: Path, address: str) -> Path:
    program("openssl")
    check(DEPLOY / "make-secrets.sh", folder / "secrets", address)
    return folder / "secrets"


@dataclass(frozen=True)
class Host:
    """A network namespace with a loopback, and no way out."""

    name: str

    @property
    def prefix(self) -> list[str]:
        return ["ip", "netns", "exec", self.name]

    def ip(self, *arguments: str) -> None:
        check("ip", "-n", self.name, *arguments)

    def connect(self, other: "Host", link: str, address: str, other_address: str) -> None:
        """Lay a cable, which is called `link` at both ends."""
        peer = ("peer", "name", link, "netns", other.name)
        check("ip", "link", "add", link, "netns", self.name, "type", "veth", *peer)
        for host, own in ((self, address), (other, other_address)):
            host.ip("address", "add", f"{own}/24", "dev", link)
            host.ip("link", "set", link, "up")


@contextlib.contextmanager
def hosts(count: int) -> Iterator[list[Host]]:
    program("ip")
    made: list[Host] = []
    try:
        for _ in range(count):
            host = Host(f"gradaudit-{uuid.uuid4().hex[:8]}")
            if subprocess.run(["ip", "netns", "add", host.name], capture_output=True).returncode:
                unavailable("network namespaces need root")
            made.append(host)
            host.ip("link", "set", "lo", "up")
        yield made
    finally:
        for host in made:
            check("ip", "netns", "delete", host.name)
