"""The launcher's process, which gets the signals and streams it would get with no wrapper."""

import contextlib
import math
import os
import queue
import resource
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from gradaudit_cli.errors import Failure

ENDING_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
_LAUNCHER_ENDED = 0
_PROBE_SECONDS = 1.0
# A job that outlives a signal by this much has handled it, as one that checkpoints on USR1 does.
_NOTICE_SECONDS = 900.0


class Job:
    """Runs `command` in the wrapper's own process group, so the terminal treats them as one."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], launch_folder: Path) -> None:
        self._signalled_at = -math.inf
        self._ended = False
        self._events: queue.SimpleQueue[int] = queue.SimpleQueue()
        for number in ENDING_SIGNALS:
            # Under nohup or `&` some are ignored, and the launcher must inherit that.
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _frame: self._events.put(number))
        self._probe = _start_probe(launch_folder)
        try:
            # Inherited descriptors stay open: MPI and process substitution pass them on.
            self._launcher = subprocess.Popen(command, env=env, close_fds=False)
        except OSError as error:
            self.close()
            raise _cannot_start(command, error) from None
        self._tell_probe(f"launcher {self._launcher.pid}")
        threading.Thread(target=self._reap, name="launcher", daemon=True).start()

    @property
    def interrupted(self) -> bool:
        return time.monotonic() - self._signalled_at < _NOTICE_SECONDS

    def wait(self, seconds: float) -> int | None:
        """Pass signals on. Return the exit status, negative for a signal, or None if it runs on."""
        if self._ended:
            return self._launcher.returncode
        try:
            event = self._events.get(timeout=seconds)
        except queue.Empty:
            return None
        if event == _LAUNCHER_ENDED:
            self._ended = True
            return self._launcher.returncode
        self._signalled_at = time.monotonic()
        if not self._reached_launcher(event):
            self.send(event)
        return None

    def signalled_since_end(self) -> bool:
        return self._ended and not self._events.empty()

    def send(self, number: int) -> None:
        self._launcher.send_signal(number)

    def close(self) -> None:
        self._probe.kill()
        self._probe.communicate()

    def _reap(self) -> None:
        self._launcher.wait()
        self._tell_probe("launcher 0")
        self._events.put(_LAUNCHER_ENDED)

    def _reached_launcher(self, number: int) -> bool:
        answers = self._probe.stdout
        assert answers is not None
        self._tell_probe(f"signal {number}")
        answered, _, _ = select.select([answers], [], [], _PROBE_SECONDS)
        if not answered:
            # Its late answer would be taken for the next signal's.
            self._probe.kill()
            return False
        try:
            return answers.readline() == b"yes\n" and os.getpgid(self._launcher.pid) == os.getpgrp()
        except ProcessLookupError:
            return True

    def _tell_probe(self, line: str) -> None:
        assert self._probe.stdin is not None
        with contextlib.suppress(OSError):
            self._probe.stdin.write(f"{line}\n".encode())


def become(command: Sequence[str], env: Mapping[str, str] = os.environ) -> NoReturn:
    """Replace this process with the plain job."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these two.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        raise _cannot_start(command, error) from None


def exit_like(status: int) -> NoReturn:
    """End this process as the launcher ended, by the same signal if it was one."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.flush()
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    # A thread may still be waiting for a frozen auditor.
    os._exit(shell_status(status))


def shell_status(status: int) -> int:
    return status if status >= 0 else 128 - status


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    with contextlib.suppress(OSError):  # Only Linux tells a zombie apart.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] != b"Z"
    return True


def _start_probe(launch_folder: Path) -> subprocess.Popen[bytes]:
    # The source goes in by the environment, so that `pkill -f gradaudit` does not take the
    # probe for the wrapper and make a signal look as if the whole group had it.
    source = Path(__file__).with_name("signal_probe.py").read_text()
    env = os.environ | {"SIGNAL_PROBE": source, "LAUNCH_FOLDER": str(launch_folder)}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
    try:
        return subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", "import os; exec(os.environ['SIGNAL_PROBE'])"],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _cannot_start(command: Sequence[str], error: OSError) -> Failure:
    status = 127 if isinstance(error, FileNotFoundError) else 126
    return Failure(f"cannot start {command[0]}: {error.strerror}", status)
