"""Running the user's own command for `gradaudit replay`, until its ranks have a verdict."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from gradaudit.capsule.errors import CANNOT_REPLAY, GONE, REPRODUCED
from gradaudit.capsule.file_guard import FileGuard
from gradaudit.capsule.folder import CapsuleFolder
from gradaudit.capsule.integrity import damage_in
from gradaudit.confirm.channel import Channel, Outcome, Request
from gradaudit.options import Options
from gradaudit.run_dir.launch import Launch
from gradaudit_cli.errors import Failure
from gradaudit_cli.wrapper.job import shell_status
from gradaudit_cli.wrapper.summary import why_none_attached

_POLL_SECONDS = 0.02
# How long the first verdict that is not `gone` waits for the other ranks'.
_GRACE_SECONDS = 2.0
# No job waits for this diagnosis.
_DIAGNOSE_SECONDS = 600.0


def replay_in_command(capsule: Path, command: Sequence[str], records: CapsuleFolder) -> Outcome:
    """`records` keeps what a replay that reproduces the fault has shown."""
    if damage := damage_in(capsule):
        return _cannot(f"{capsule} is damaged, or is not a capsule: {damage}")
    with tempfile.TemporaryDirectory("", "gradaudit-", ignore_cleanup_errors=True) as name:
        launch = Launch(Path(name))
        channel = Channel(launch.folder)
        channel.ask(Request(str(capsule.absolute()), records.shown(capsule.stem)))
        try:
            with _running(command, _environment(launch)) as job:
                outcome = _wait(job, channel, launch)
        finally:
            FileGuard(channel.files, allows_programs=True).remove_new_files()
    if outcome.shown:
        records.note_shown(capsule.stem, outcome.shown)
    return outcome


def _environment(launch: Launch) -> dict[str, str]:
    """The ranks report to nobody, and keep what they write in the launch's folder."""
    folder = Channel(launch.folder).files / "audit"
    options = Options(dir=folder, capsule_mb=0, diagnose_seconds=_DIAGNOSE_SECONDS)
    env = {name: value for name, value in os.environ.items() if not name.startswith("GRADAUDIT_")}
    return env | options.to_env() | launch.to_env()


@contextlib.contextmanager
def _running(command: Sequence[str], env: dict[str, str]) -> Iterator["subprocess.Popen[bytes]"]:
    """Its output goes to standard error, and no process of it outlives the block."""
    try:
        job = subprocess.Popen(command, env=env, stdout=2, start_new_session=True)
    except OSError as error:
        raise Failure(f"cannot start {command[0]}: {error.strerror}", CANNOT_REPLAY) from None
    ending = (signal.SIGTERM, signal.SIGHUP)
    handlers = [signal.signal(each, lambda number, _: sys.exit(128 + number)) for each in ending]
    try:
        yield job
    finally:
        # No gentler signal will do: a script may answer that with a checkpoint.
        for pid in [-job.pid, *_descendants(job.pid)]:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        job.wait()
        for number, handler in zip(ending, handlers, strict=True):
            signal.signal(number, handler)


def _descendants(pid: int) -> list[int]:
    """Torchrun gives each rank a session of its own. With no `/proc`, the ranks end themselves."""
    children: list[int] = []
    with contextlib.suppress(OSError):
        for path in Path(f"/proc/{pid}/task").glob("*/children"):
            children += map(int, path.read_text().split())
    return [each for child in children for each in (child, *_descendants(child))]


def _wait(job: "subprocess.Popen[bytes]", channel: Channel, launch: Launch) -> Outcome:
    until = None
    while True:
        status, outcomes = job.poll(), channel.outcomes()
        complete = bool(outcomes) and len(outcomes) >= len(channel.ranks())
        if adverse := [each for each in outcomes if each.status != GONE]:
            until = until or time.monotonic() + _GRACE_SECONDS
            if complete or status is not None or time.monotonic() > until:
                return min(adverse, key=lambda x: (x.status != REPRODUCED, x.second_hand))
        elif complete:
            return outcomes[0]
        elif status is not None:
            return _cannot(_why_no_verdict(launch, shell_status(status)))
        time.sleep(_POLL_SECONDS)


def _why_no_verdict(launch: Launch, status: int) -> str:
    ended = f"the command ended with status {status} before the step was judged"
    if declined := launch.declined():
        return f"{ended}: {declined[0]}"
    return ended if status else f"{ended}: {why_none_attached(launch)}"


def _cannot(reason: str) -> Outcome:
    return Outcome(CANNOT_REPLAY, f"cannot replay: {reason}")
