"""`--report`."""

import json
import os
from pathlib import Path

from gradaudit.files import atomic_file
from gradaudit_auditor.queries import Document
from gradaudit_cli.render.text import say


def write_report(path: Path | None, incidents: list[Document]) -> None:
    if path is None:
        return
    data = json.dumps(incidents, indent=2).encode() + b"\n"
    try:
        if path.exists() and not path.is_file():
            _write_to_pipe(path, data)
            return
        umask = os.umask(0o077)
        os.umask(umask)
        with atomic_file(path.resolve()) as file:
            os.fchmod(file.fileno(), 0o666 & ~umask)
            file.write(data)
    except OSError as error:
        say(f"cannot write the report {path}: {error.strerror}")


def _write_to_pipe(path: Path, data: bytes) -> None:
    """A pipe that nobody reads is an error, where a plain `open` would wait for ever."""
    with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb") as pipe:
        os.set_blocking(pipe.fileno(), True)
        pipe.write(data)
