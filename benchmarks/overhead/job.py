"""A real job that is frozen, auditor and all, whenever it is not its turn."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Listener
from pathlib import Path

import psutil
from workloads import Workload

RANKS = 2
# Every timer that expired during the freeze fires at once, which a job that runs on never pays.
THAW_SECONDS = 0.05
TORCHRUN = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(RANKS)]
LAUNCHERS = {
    "gradaudit": ["-m", "gradaudit_cli", "run"],
    "other_release": ["-m", "gradaudit_cli", "run"],
    "gradaudit_deep": ["-m", "gradaudit_cli", "run", "--deep-every", "1"],
}
PLAIN = ["-m", "torch.distributed.run"]
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


class JobFailed(Exception):
    pass


class Job:
    def __init__(self, workload, variant, habit="healthy", python_path=""):
        self._folder = tempfile.TemporaryDirectory(prefix="gradaudit-bench-")
        self._count = 1 if Workload.named(workload).stack == "alone" else RANKS
        self._log = Path(self._folder.name, "log.txt")
        self._listener = Listener(str(Path(self._folder.name, "turns")), backlog=RANKS)
        script = [str(Path(__file__).with_name("rank.py")), self._listener.address]
        # A frozen rank must not look stalled, and no turn lasts this long.
        env = ENVIRONMENT | {"GRADAUDIT_STALL_SECONDS": "86400"}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (python_path, env.get("PYTHONPATH"))))
        with self._log.open("w") as log:
            self._process = psutil.Popen(
                [
                    sys.executable,
                    *LAUNCHERS.get(variant, PLAIN),
                    *TORCHRUN[:-1],
                    str(self._count),
                    *script,
                    workload,
                    variant,
                    habit,
                ],
                cwd=self._folder.name,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # A frozen member can get its whole process group a SIGHUP, the caller included.
                start_new_session=True,
            )
        self._ranks = []
        self._processes = []

    def turn(self, steps):
        """Return the slowest rank's figures."""
        while len(self._ranks) < self._count:
            self._ranks.append(self._accept())
            self._processes = [self._process, *self._process.children(recursive=True)]
        self._each(psutil.Process.resume)
        time.sleep(THAW_SECONDS)
        for rank in self._ranks:
            rank.send(steps)
        try:
            results = [rank.recv() for rank in self._ranks]
        except (EOFError, ConnectionError):
            psutil.wait_procs([self._process], timeout=60)  # The launcher says how a rank ended.
            raise JobFailed(self._log.read_text()[-3000:]) from None
        self._each(psutil.Process.suspend)
        return {name: max(result[name] for result in results) for name in results[0]}

    def _accept(self):
        self._listener._listener._socket.settimeout(1)
        while self._process.poll() is None:
            with contextlib.suppress(TimeoutError):
                return self._listener.accept()
        raise JobFailed(self._log.read_text()[-3000:])

    def _each(self, action):
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)

    def close(self):
        self._each(psutil.Process.resume)
        for rank in self._ranks:
            rank.close()
        if not self._ranks and self._process.poll() is None:
            self._process.terminate()
        self._process.wait(60)
        output = self._log.read_text()
        self._listener.close()
        self._folder.cleanup()
        if any(words in output for words in ("internal error", "no rank attached", "not audited")):
            raise JobFailed(f"the agent did not do its work:\n{output[-3000:]}")
