"""The auditor that a wrapper starts when it is given none."""

import ctypes
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from gradaudit.run_dir.launch import Launch
from gradaudit_auditor.store.sqlite_reader import defect_of
from gradaudit_cli.render.text import say
from gradaudit_cli.store import claim_store_file, discard_if_empty

_RESTART_SECONDS = 1.0
_STOP_SECONDS = 1.0
_PR_SET_PDEATHSIG = 1


class EmbeddedAuditor:
    """Listens on loopback, with tokens that keep the machine's other users out."""

    def __init__(self, folder: Path, launch: Launch, metrics: str | None) -> None:
        self.report_token = secrets.token_urlsafe()
        self.read_token = secrets.token_urlsafe()
        self.folder = folder
        self._launch = launch
        self._metrics = metrics
        self._log = launch.folder / "auditor.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._started = -_RESTART_SECONDS
        self._given_up = self._was_listening = False
        self.db = self._launch.folder / "store.db"
        self._claim()

    @property
    def address(self) -> str | None:
        try:
            return self._launch.address_file.read_text().strip()
        except OSError:
            return None

    @property
    def temporary(self) -> bool:
        return self.db.parent == self._launch.folder

    def replace_damaged_store(self) -> None:
        """Call it while the auditor is not running."""
        if self._was_listening and not self.temporary and (defect := defect_of(self.db)):
            say(f"{self.db} {defect}; it is left as it is, and another file takes its place")
            self._was_listening = False
            self._claim()

    def discard_unused_store(self) -> None:
        if not self._was_listening:
            discard_if_empty(self.db)

    def _claim(self) -> None:
        try:
            self.db = claim_store_file(self.folder)
        except OSError as error:
            self._use_temporary_store(f"cannot write to {self.folder}: {error.strerror}")

    def _use_temporary_store(self, reason: str) -> None:
        say(f"{reason}; incidents will still be printed and reported")
        self.discard_unused_store()
        self.db = self._launch.folder / "store.db"

    def keep_running(self) -> None:
        """Start the auditor, or start it again. Call it from the main thread."""
        if self._process is not None:
            self._was_listening |= self.address is not None
            if self._process.poll() is None:
                return
            if self.address is None and self._process.returncode > 0:
                self._do_with_less()
            self._launch.address_file.unlink(missing_ok=True)
            self._process = None
            self.replace_damaged_store()
        if not self._given_up and time.monotonic() - self._started >= _RESTART_SECONDS:
            self._started = time.monotonic()
            self._process = self._start()

    def stop(self, *, at_once: bool = False) -> None:
        """End the auditor. Killing it loses nothing that it has acknowledged."""
        if self._process is None:
            return
        self._was_listening |= self.address is not None
        try:
            if not at_once and self.address:
                self._process.terminate()
                self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            pass
        self._process.kill()
        self._process.wait()
        self._process = None

    def _start(self) -> subprocess.Popen[bytes]:
        env = {key: value for key, value in os.environ.items() if not key.startswith("GRADAUDIT_")}
        env |= {"GRADAUDIT_TOKEN": self.report_token, "GRADAUDIT_READ_TOKEN": self.read_token}
        if paths := env.get("PYTHONPATH"):
            env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
        command = [sys.executable, "-m", "gradaudit_cli", "serve", "--listen", "127.0.0.1:0"]
        command += ["--db", str(self.db), "--metrics", self._metrics or "off"]
        command += ["--address-file", str(self._launch.address_file)]
        command += ["--wrapper-pid", str(os.getpid())]
        with self._log.open("wb") as log:
            # Its own session spares it the signals that are meant for the job.
            return subprocess.Popen(
                command,
                env=env,
                cwd=self._launch.folder,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _do_with_less(self) -> None:
        lines = self._log.read_text(errors="replace").splitlines() or ["no reason given"]
        reason = f"the embedded auditor did not start: {lines[-1].removeprefix('gradaudit: ')}"
        if self._metrics:
            say(f"{reason}; trying without metrics")
            self._metrics = None
        elif not self.temporary:
            self._use_temporary_store(reason)
        else:
            say(f"{reason}; the wrapper will read its ranks' findings itself")
            self._given_up = True


def end_with_wrapper(wrapper_pid: int) -> None:
    """In the auditor's process: die when the wrapper does, however it does."""
    if sys.platform == "linux":
        # Unlike the thread below, this also ends a stopped process.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != wrapper_pid:
        os._exit(0)

    def wait_for_closed_pipe() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=wait_for_closed_pipe, name="wrapper", daemon=True).start()
