"""Pages for each error without holding anything up: `--on-incident` runs a command."""

import contextlib
import json
import os
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import monotonic

from gradaudit_auditor.queries import Document
from gradaudit_cli.render.text import say

PAGE_SECONDS = 30.0
# For a page that is under way when the job is told to end.
_HURRIED_SECONDS = 3.0
_QUIET_SECONDS = 1.0
TICK_SECONDS = 0.1
_STDERR = 2
# Copies the command's output to standard error, and once nobody reads that, to nowhere. Otherwise
# an `echo` would end the command by SIGPIPE before it had paged.
_RELAY = "trap '' PIPE XFSZ; cat || cat > /dev/null"


class Pager(ABC):
    # The option that asked for it.
    flag: str
    # How many pages may be under way together.
    at_once = 4

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._workers = ThreadPoolExecutor(self.at_once, thread_name_prefix="pager")
        self._pages: list[Future[None]] = []
        self._deadline = float("inf")

    def page(self, incident: Document) -> None:
        self._pages.append(self._workers.submit(self._run, incident))

    def close(
        self, *, hurried: bool = False, signalled: Callable[[], bool] = lambda: False
    ) -> None:
        """Wait for the pages that are due, for one time limit in all or until a signal."""
        seconds = min(self._seconds, _HURRIED_SECONDS) if hurried else self._seconds
        self._deadline = monotonic() + seconds
        say_at = monotonic() + _QUIET_SECONDS
        while wait(self._pages, TICK_SECONDS).not_done:
            if signalled():
                self._deadline = 0
            elif monotonic() >= say_at:
                say(f"waiting up to {seconds:.0f} s for {self.flag}; Ctrl-C ends it")
                say_at = float("inf")
        self._workers.shutdown()

    @abstractmethod
    def send(self, incident: Document) -> str:
        """Return what went wrong, if anything did, and do so as soon as it `is_overdue`."""

    def is_overdue(self, began: float) -> bool:
        return monotonic() >= min(began + self._seconds, self._deadline)

    def _run(self, incident: Document) -> None:
        try:
            late = monotonic() >= self._deadline
            outcome = "was not run: earlier ones used up the time" if late else self.send(incident)
        except OSError as error:
            outcome = f"could not start: {error.strerror}"
        if outcome:
            say(f"{self.flag} for {incident['id']} {outcome}")


class CommandPager(Pager):
    flag = "--on-incident"

    def __init__(self, command: str, *, seconds: float = PAGE_SECONDS) -> None:
        super().__init__(seconds)
        self._command = command

    def send(self, incident: Document) -> str:
        relay = subprocess.Popen(
            _RELAY,
            shell=True,
            stdin=subprocess.PIPE,
            stdout=_STDERR,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            with subprocess.Popen(
                self._command,
                shell=True,
                stdin=subprocess.PIPE,
                stdout=relay.stdin,
                stderr=relay.stdin,
                start_new_session=True,
            ) as process:
                return self._see_out(process, json.dumps(incident).encode() + b"\n")
        finally:
            # It lives on for whatever the command has left in the background.
            with contextlib.suppress(subprocess.TimeoutExpired):
                relay.communicate(timeout=2 * TICK_SECONDS)

    def _see_out(self, process: subprocess.Popen[bytes], payload: bytes) -> str:
        began = monotonic()
        # A command that does not read its input must not block the one who would end it.
        with ThreadPoolExecutor(1) as feeder:
            ended = feeder.submit(process.communicate, payload)
            while wait([ended], TICK_SECONDS).not_done:
                if self.is_overdue(began):
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    return f"was ended after {monotonic() - began:.0f} s, and may not have paged"
        return f"exited with status {process.returncode}" if process.returncode else ""
