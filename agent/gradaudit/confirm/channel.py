"""The folder through which `gradaudit replay` and its ranks talk. It needs no torch."""

import contextlib
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from gradaudit.capsule.errors import CANNOT_REPLAY
from gradaudit.run_dir.files import write_atomically
from gradaudit.run_dir.launch import Launch

# How long a rank that has its verdict waits to be ended, before it ends itself.
_PATIENCE_SECONDS = 120
_POLL_SECONDS = 0.05


class Request(NamedTuple):
    capsule: str
    # What earlier replays of it have shown.
    shown: Sequence[str]


class Outcome(NamedTuple):
    status: int
    message: str
    # A peer's message names the cause better.
    second_hand: bool = False
    shown: Sequence[str] = ()


class Channel:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.files = folder / "files"
        self.request_file = Launch(folder).replay_request

    def ask(self, request: Request) -> None:
        self.files.mkdir()
        self.request_file.write_text(json.dumps(request))

    def request(self) -> Request:
        return Request(*json.loads(self.request_file.read_text()))

    def join(self) -> None:
        """This process trains, so its verdict is needed."""
        self._own("rank").touch()

    def ranks(self) -> list[str]:
        return [each.stem for each in self._folder.glob("*.rank")]

    def outcomes(self) -> list[Outcome]:
        return [Outcome(*json.loads(x.read_text())) for x in sorted(self._folder.glob("*.outcome"))]

    def answer(self, outcome: Outcome) -> NoReturn:
        """The launcher is ended first. Otherwise it would complain, or run its next command."""
        with contextlib.suppress(ValueError):  # A script's handler would save a checkpoint.
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGCHLD):
                signal.signal(number, signal.SIG_DFL)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        try:
            self.join()
            write_atomically(self._own("outcome"), json.dumps(outcome).encode())
            until = time.monotonic() + _PATIENCE_SECONDS
            while self._folder.exists() and time.monotonic() < until:
                time.sleep(_POLL_SECONDS)
        finally:
            os._exit(1)

    def give_up(self, reason: str) -> NoReturn:
        self.answer(Outcome(CANNOT_REPLAY, f"cannot replay: {reason}"))

    def _own(self, kind: str) -> Path:
        return self._folder / f"{socket.gethostname()}-{os.getpid()}.{kind}"
