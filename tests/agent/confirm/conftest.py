import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from agent.findings import read_findings
from cli.harness import PATIENCE_SECONDS, environment, in_process

FORKING_PYTHON = Path(__file__).parents[1] / "forking_python.py"
LATE = "from agent import slow_device; slow_device.install()\n"


@pytest.fixture(scope="session")
def python():
    with tempfile.TemporaryDirectory() as folder:
        address = os.path.join(folder, "socket")
        command = [sys.executable, FORKING_PYTHON, address]
        with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as server:
            assert server.stdout.readline() == b"ready\n"
            yield [sys.executable, "-S", FORKING_PYTHON, address]
            server.kill()


class Project:
    """A script that has had a fault, and `gradaudit replay` with that script as the command."""

    def __init__(self, folder, python):
        self.folder, self._python = folder, python
        self.script = folder / "train.py"

    def run(self, source, *arguments, kind="nonfinite", **options):
        self.source = LATE * bool(os.environ.get("SLOW_DEVICE")) + source
        self.script.write_text(self.source)
        (launch := self.folder / "launch").mkdir()
        options = {"launch": launch, "deep_every": 0} | options
        env = environment(**{f"GRADAUDIT_{k.upper()}": str(v) for k, v in options.items()})
        result = subprocess.run(
            [*self._python, "train.py", *arguments],
            cwd=self.folder,
            env=env,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert "internal error" not in result.stderr, result.stderr
        findings = [each for _, each in read_findings(self.folder / ".gradaudit")]
        self.finding = next((each for each in findings if each.kind == kind), None)
        assert self.finding and self.finding.evidence.capsule, (findings, result.stderr)
        self.capsule = Path(self.finding.evidence.capsule)
        return self

    def replay(self, *edits, arguments=(), **env):
        """Each edit is a pair of old and new text, in the script as the job had it."""
        source = self.source
        for old, new in edits:
            assert old in source, old
            source = source.replace(old, new)
        self.script.write_text(source)
        command = ("--", *self._python, "train.py", *arguments)
        result = in_process(self.folder, "replay", self.capsule, *command, **env)
        self.said = result.stdout + result.stderr
        print(self.said)
        assert "internal error" not in self.said
        return result.returncode


@pytest.fixture
def project(python, tmp_path):
    return Project(tmp_path, python)
