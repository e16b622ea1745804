"""How a job was started. It stays under `--dir`, since masking can miss a secret."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from gradaudit import notebook
from gradaudit.run_dir.files import write_atomically
from gradaudit.run_dir.gitignore import make_ignored_folder
from gradaudit.run_dir.launch import Launch
from gradaudit.run_dir.masking import mask_arguments

_GIT_SECONDS = 10
_GIT_STATUS = "git --no-optional-locks status --porcelain=v2 --branch --untracked-files=no".split()


def main_script() -> str:
    return os.path.abspath(getattr(sys.modules["__main__"], "__file__", None) or "")


def repository_of(path: Path) -> Path | None:
    return next((each for each in (path, *path.parents) if os.path.exists(each / ".git")), None)


def record_path(folder: Path, attempt_id: str) -> Path:
    return folder / "job-records" / f"{Path(attempt_id).name}.json"


def write_job_record(folder: Path, run_id: str, run_name: str, attempt_id: str) -> None:
    """It may wait for git, so give it a thread. Without a record, an export only says less."""
    path = record_path(folder, attempt_id)
    record = {"run_id": run_id, "run": run_name}
    arguments = [] if notebook.is_notebook() else sys.argv[1:]
    record["arguments"] = shlex.join(mask_arguments(list(map(str, arguments))))
    record["command"] = _command()
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        make_ignored_folder(path.parent)
        write_atomically(path, json.dumps(record).encode())
        if commit := _commit():
            write_atomically(path, json.dumps(record | {"commit": commit}).encode())


def read_job_record(path: Path) -> dict[str, str]:
    """Empty if the file is absent, or is not one that `write_job_record` wrote."""
    try:
        record = {name: str(value) for name, value in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, AttributeError):
        return {}
    return record if record.keys() - {"commit", "command"} == {"run_id", "run", "arguments"} else {}


def command_line(command: Sequence[str]) -> str:
    """As the user would type it, with secrets masked."""
    words = mask_arguments(list(map(str, command)))
    if len(words) > 1 and os.path.basename(words[1]) == "torchrun":
        words = ["torchrun", *words[2:]]
    return shlex.join(words)


def _command() -> str:
    """What starts this job again."""
    if notebook.is_notebook():
        return shlex.join(["jupyter", "execute", notebook.notebook_file() or "NOTEBOOK.ipynb"])
    with contextlib.suppress(OSError):
        if launch := Launch.from_env():
            return launch.command_file.read_text()
    launcher, arguments = ["python"], sys.orig_argv[1:]
    if "TORCHELASTIC_RUN_ID" in os.environ:
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "1")
        launcher = ["torchrun", "--standalone", "--nproc-per-node", ranks]
        arguments = arguments[arguments[:1] == ["-u"] :]
    return command_line([*launcher, *arguments])


def _commit() -> str:
    script = Path(main_script())
    # An installed trainer is run from the folder of the project that it trains.
    repository = repository_of(Path.cwd() if "site-packages" in script.parts else script)
    if repository is None:
        return ""
    status = subprocess.run(
        _GIT_STATUS,
        cwd=repository,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_GIT_SECONDS,
    )
    lines = status.stdout.decode(errors="replace").splitlines()
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid ")), "")
    edited = any(not line.startswith("#") for line in lines)
    return commit + " with uncommitted changes" * edited if commit.isalnum() else ""
