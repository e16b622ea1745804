"""What a wrapper and the agents on its node tell each other, through a private local folder."""

import json
import os
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gradaudit.notebook import script_name
from gradaudit.run_dir.files import write_atomically
from gradaudit.stopping import STOPPED_STATUS as STOPPED_STATUS

LAUNCH_VARIABLE = "GRADAUDIT_LAUNCH"
BOOT_FOLDER = Path(__file__).parents[1] / "startup" / "boot"
_MAX_SOCKET_PATH = 100


@dataclass(frozen=True, slots=True)
class Launch:
    folder: Path

    @classmethod
    def from_env(cls, env: Mapping[str, str] = os.environ) -> "Launch | None":
        return cls(Path(env[LAUNCH_VARIABLE])) if env.get(LAUNCH_VARIABLE) else None

    def to_env(self, env: Mapping[str, str] = os.environ) -> dict[str, str]:
        """The variables that make every Python process of the job load the agent."""
        paths = filter(None, (str(BOOT_FOLDER), env.get("PYTHONPATH")))
        return {LAUNCH_VARIABLE: str(self.folder), "PYTHONPATH": os.pathsep.join(paths)}

    @property
    def address_file(self) -> Path:
        """Holds the embedded auditor's HOST:PORT once it listens."""
        return self.folder / "auditor"

    @property
    def replay_request(self) -> Path:
        """It exists if the job is the command of `gradaudit replay`."""
        return self.folder / "replay.json"

    @property
    def command_file(self) -> Path:
        """Holds the command that the wrapper has started, with its secrets masked."""
        return self.folder / "command"

    @contextmanager
    def socket_address(self) -> Iterator[str]:
        """The Unix socket on which the wrapper takes its ranks' reports."""
        path = self.folder / "socket"
        if len(os.fsencode(path)) <= _MAX_SOCKET_PATH:
            yield str(path)
            return
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            yield f"/proc/self/fd/{descriptor}/{path.name}"
        finally:
            os.close(descriptor)

    def mark(self, event: str) -> None:
        """Record that some process got as far as `python` or `torch`, or has `stopped` the job,
        or has `checked` enough of it."""
        (self.folder / event).touch()

    def marked(self, event: str) -> bool:
        return (self.folder / event).exists()

    @property
    def journals(self) -> Path:
        """Holds each rank's last collectives, and the way it ended."""
        return self.folder / "journals"

    def note_exit(self, pid: int, status: int) -> None:
        """Record that a rank has ended by itself. The status is negative for a signal."""
        if self.journals.exists():
            write_atomically(self.journals / f"{pid}.exit", str(status).encode())

    def exit_status(self, pid: int) -> int | None:
        path = self.journals / f"{pid}.exit"
        return int(path.read_text()) if path.exists() else None

    def decline(self, reason: str) -> None:
        """Record why a model is not audited."""
        name = uuid.uuid5(uuid.NAMESPACE_OID, reason).hex
        write_atomically(self.folder / "declined" / f"{name}.txt", reason.encode())

    def declined(self) -> list[str]:
        return sorted(path.read_text() for path in self.folder.glob("declined/*.txt"))

    def note_check(self, name: str, result: str, detail: str) -> None:
        """Record how one of the checks of `gradaudit check` went, on some rank."""
        text = json.dumps([name, result, detail])
        file = f"{uuid.uuid5(uuid.NAMESPACE_OID, text).hex}.json"
        write_atomically(self.folder / "checks" / file, text.encode())

    def checks(self) -> list[list[str]]:
        return sorted(json.loads(path.read_text()) for path in self.folder.glob("checks/*.json"))


def default_run_name(script: str = "", env: Mapping[str, str] = os.environ) -> str:
    """The scheduler's name for the job, else the script's name and the time."""
    if job := env.get("SLURM_JOB_ID"):
        return f"{env.get('SLURM_JOB_NAME') or 'slurm'}-{job}"
    if "KUBERNETES_SERVICE_HOST" in env and env.get("JOB_NAME"):
        return env["JOB_NAME"]
    stem = Path(script or script_name()).stem.lstrip("-") or "run"
    return f"{stem}-{time.strftime('%Y%m%d-%H%M', time.gmtime())}"


def default_run_id(name: str, env: Mapping[str, str] = os.environ, *, script: str = "") -> str:
    """An id that a requeued job gets again, and that no other job gets."""
    if job := env.get("SLURM_JOB_ID"):
        # Launches in one allocation differ in their step, or with no `srun` in their script.
        step = env.get("SLURM_STEP_ID") or ascii(script or sys.argv[0])
        parts = (env.get("SLURM_CLUSTER_NAME", ""), job, step, name)
    elif "KUBERNETES_SERVICE_HOST" in env and env.get("JOB_UID"):
        parts = ("kubernetes", env["JOB_UID"], "", name)
    else:
        return uuid.uuid4().hex
    return uuid.uuid5(uuid.NAMESPACE_OID, "/".join(parts)).hex
