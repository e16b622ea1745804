"""Tells whether a signal went to the whole process group. It runs as a script, signals blocked.

A process cannot tell whether a signal was sent to it alone or to its whole group. This probe
only ever gets the second kind, which the launcher has received too and must not be sent again.
It also clears up after a wrapper that was killed.

It reads lines from the wrapper: `launcher PID` (0 once that has ended), and `signal NUMBER`,
to which it answers `yes` or `no`.
"""

import contextlib
import os
import shutil
import signal
import sys
import time

# A scheduler signals the processes of a job one after another.
_PATIENCE_SECONDS = 0.05


def _received(number: int) -> bool:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while number not in signal.sigpending():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    signal.sigwait({number})
    return True


def main(launch_folder: str) -> None:
    launcher = 0
    with contextlib.suppress(BrokenPipeError):
        for line in sys.stdin:
            word, number = line.split()
            if word == "launcher":
                launcher = int(number)
            else:
                print("yes" if _received(int(number)) else "no", flush=True)
    if launcher:
        with contextlib.suppress(ProcessLookupError):
            os.kill(launcher, signal.SIGTERM)
    shutil.rmtree(launch_folder, ignore_errors=True)


if __name__ == "__main__":
    main(os.environ["LAUNCH_FOLDER"])
