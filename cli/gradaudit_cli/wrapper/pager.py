"""`--on-incident`: the user's command, run for each error without holding anything up."""

import contextlib
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

from gradaudit_auditor.queries import Document
from gradaudit_cli.render.text import say

PAGE_SECONDS = 30.0
_AT_ONCE = 4
_STDERR = 2


class Pager:
    def __init__(self, command: str, *, seconds: float = PAGE_SECONDS) -> None:
        self._command = command
        self._seconds = seconds
        self._workers = ThreadPoolExecutor(_AT_ONCE, thread_name_prefix="on-incident")
        self._deadline = float("inf")

    def page(self, incident: Document) -> None:
        self._workers.submit(self._run, incident)

    def close(self) -> None:
        """Wait for the commands that are due, for one time limit in all."""
        self._deadline = monotonic() + self._seconds
        self._workers.shutdown()

    def _run(self, incident: Document) -> None:
        try:
            outcome = self._outcome(json.dumps(incident).encode() + b"\n")
        except OSError as error:
            outcome = f"could not start: {error.strerror}"
        if outcome:
            say(f"--on-incident for {incident['id']} {outcome}")

    def _outcome(self, payload: bytes) -> str:
        seconds = min(self._seconds, self._deadline - monotonic())
        if seconds <= 0:
            return "was not run: earlier ones used up the time"
        with subprocess.Popen(
            self._command, shell=True, stdin=subprocess.PIPE, stdout=_STDERR, start_new_session=True
        ) as process:
            try:
                process.communicate(payload, timeout=seconds)
            except subprocess.TimeoutExpired:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                return f"was ended after {seconds:.0f} s"
        return f"exited with status {process.returncode}" if process.returncode else ""
