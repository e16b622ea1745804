"""`--on-incident`: the user's command, run for each error without holding anything up."""

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import monotonic

from gradaudit_auditor.queries import Document
from gradaudit_cli.render.text import say

PAGE_SECONDS = 30.0
# For a page that is under way when the job is told to end.
_HURRIED_SECONDS = 3.0
_QUIET_SECONDS = 1.0
_TICK_SECONDS = 0.1
_AT_ONCE = 4
_STDERR = 2
# Copies the command's output to standard error, and once nobody reads that, to nowhere. Otherwise
# an `echo` would end the command by SIGPIPE before it had paged.
_RELAY = "trap '' PIPE XFSZ; cat || cat > /dev/null"


class Pager:
    def __init__(self, command: str, *, seconds: float = PAGE_SECONDS) -> None:
        self._command = command
        self._seconds = seconds
        self._workers = ThreadPoolExecutor(_AT_ONCE, thread_name_prefix="on-incident")
        self._pages: list[Future[None]] = []
        self._deadline = float("inf")

    def page(self, incident: Document) -> None:
        self._pages.append(self._workers.submit(self._run, incident))

    def close(
        self, *, hurried: bool = False, signalled: Callable[[], bool] = lambda: False
    ) -> None:
        """Wait for the commands that are due, for one time limit in all or until a signal."""
        seconds = min(self._seconds, _HURRIED_SECONDS) if hurried else self._seconds
        self._deadline = monotonic() + seconds
        say_at = monotonic() + _QUIET_SECONDS
        while wait(self._pages, _TICK_SECONDS).not_done:
            if signalled():
                self._deadline = 0
            elif monotonic() >= say_at:
                say(f"waiting up to {seconds:.0f} s for --on-incident; Ctrl-C ends it")
                say_at = float("inf")
        self._workers.shutdown()

    def _run(self, incident: Document) -> None:
        try:
            outcome = self._outcome(json.dumps(incident).encode() + b"\n")
        except OSError as error:
            outcome = f"could not start: {error.strerror}"
        if outcome:
            say(f"--on-incident for {incident['id']} {outcome}")

    def _outcome(self, payload: bytes) -> str:
        if monotonic() >= self._deadline:
            return "was not run: earlier ones used up the time"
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
                return self._see_out(process, payload)
        finally:
            # It lives on for whatever the command has left in the background.
            with contextlib.suppress(subprocess.TimeoutExpired):
                relay.communicate(timeout=2 * _TICK_SECONDS)

    def _see_out(self, process: subprocess.Popen[bytes], payload: bytes) -> str:
        began = monotonic()
        # A command that does not read its input must not block the one who would end it.
        with ThreadPoolExecutor(1) as feeder:
            ended = feeder.submit(process.communicate, payload)
            while wait([ended], _TICK_SECONDS).not_done:
                if monotonic() >= min(began + self._seconds, self._deadline):
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    return f"was ended after {monotonic() - began:.0f} s, and may not have paged"
        return f"exited with status {process.returncode}" if process.returncode else ""
