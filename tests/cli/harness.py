"""Runs the real command, and real auditors, for the tests of the command and of deploy/."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import psutil

from gradaudit_cli.main import exit_status

T = TypeVar("T")

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
GRADAUDIT = str(BIN / "gradaudit")
TWO_RANKS = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")
PATIENCE_SECONDS = 120


def environment(**extra: str) -> dict[str, str]:
    """The test's own, less whatever would redirect the command or colour its output."""
    foreign = ("GRADAUDIT_", "SLURM_", "KUBERNETES_", "FORCE_COLOR", "NO_COLOR", "COLUMNS")
    env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    return env | {
        "PATH": f"{BIN}{os.pathsep}{env['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, (str(ROOT / "tests"), env.get("PYTHONPATH")))),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        **extra,
    }


def gradaudit(
    folder: Path, *arguments: object, stdin: str = "", **env: str
) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(
        [GRADAUDIT, *map(str, arguments)],
        cwd=folder,
        env=environment(**env),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert "gradaudit_cli/" not in result.stderr, result.stderr  # a traceback of ours
    return result


def in_process(folder: Path, *arguments: object, **env: str) -> subprocess.CompletedProcess[str]:
    """Like `gradaudit`, less the half second of starting Python. Not for what runs a job."""
    out, err, before = io.StringIO(), io.StringIO(), Path.cwd()
    with (
        mock.patch.dict(os.environ, environment(**env), clear=True),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        os.chdir(folder)
        try:
            status = exit_status(list(map(str, arguments)))
        finally:
            os.chdir(before)
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())


def query(folder: Path, *arguments: object, **env: str) -> Any:
    result = in_process(folder, *arguments, "--json", **env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def python(code: str) -> list[str]:
    return [sys.executable, "-c", textwrap.dedent(code)]


def wait_until(condition: Callable[[], T | None], what: str) -> T:
    deadline = time.monotonic() + PATIENCE_SECONDS
    pause = 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
        pause = min(1.25 * pause, 0.4)
    return value


def has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass(frozen=True)
class Background:
    process: subprocess.Popen[bytes]
    out_file: Path
    err_file: Path

    @property
    def stdout(self) -> str:
        return self.out_file.read_text()

    @property
    def stderr(self) -> str:
        return self.err_file.read_text()

    def wait_for(self, text: str) -> None:
        def printed() -> bool:
            ended = self.process.poll() is not None
            found = text in self.stdout + self.stderr
            assert found or not ended, f"ended without {text!r}:\n{self.stdout}{self.stderr}"
            return found

        wait_until(printed, repr(text))

    def finish(self) -> int:
        """Close standard input, which is what stand-in jobs wait for, and return the status."""
        self.process.communicate(timeout=PATIENCE_SECONDS)
        return self.process.returncode

    def descendants(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)


@contextlib.contextmanager
def background(folder: Path, command: Sequence[object], **env: str) -> Iterator[Background]:
    """Run a command in a session of its own, and leave nothing of it behind."""
    stem = folder / f"output-{time.monotonic_ns()}"
    out_file, err_file = stem.with_suffix(".out"), stem.with_suffix(".err")
    with out_file.open("wb") as out, err_file.open("wb") as err:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=environment(**env),
            stdin=subprocess.PIPE,
            stdout=out,
            stderr=err,
            start_new_session=True,
            preexec_fn=_default_signals,
        )
    running = Background(process, out_file, err_file)
    try:
        yield running
    finally:
        if process.poll() is None:
            for child in running.descendants():
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            process.kill()
            process.communicate()
        print(running.stdout, running.stderr, sep="")


def _default_signals() -> None:
    """A test run that was started with `&` or nohup ignores these, and so would its children."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def auditor(
    folder: Path, *flags: object, prefix: Sequence[str] = (), **env: str
) -> Iterator[tuple[str, Background]]:
    """Yield the address of a real `gradaudit serve`, and its process. Later flags win."""
    address_file = folder / f"address-{time.monotonic_ns()}"
    command = [*prefix, GRADAUDIT, "serve", "--listen", "127.0.0.1:0", "--metrics", "off"]
    command += ["--db", str(folder / "auditor.db"), "--address-file", str(address_file)]
    with background(folder, [*command, *flags], **env) as server:
        server.wait_for("listening on")
        wait_until(address_file.exists, "the address file")
        yield address_file.read_text(), server
