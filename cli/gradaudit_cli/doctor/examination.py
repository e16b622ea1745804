"""Runs a faulty job under the real wrapper, and compares the report with what was planted."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from gradaudit_auditor.queries import Document
from gradaudit_cli.doctor.stack_limits import STACK_LIMITS
from gradaudit_cli.source import Source
from gradaudit_cli.wrapper.torchrun import torchrun_command

_FAULTY_JOB = Path(__file__).with_name("faulty_job.py")
_JOB_SECONDS = 180
_LOG_LINES = 25
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    works: bool
    # What is true when it works.
    claim: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Examination:
    versions: dict[str, str]
    checks: list[Check]
    # What the agent does without, because this release of torch lacks something it uses.
    missing_features: list[str]
    log: list[str]

    @property
    def healthy(self) -> bool:
        return all(check.works for check in self.checks)

    def document(self) -> dict[str, Any]:
        return asdict(self) | {"healthy": self.healthy, "stack_limits": STACK_LIMITS}

    def lines(self) -> list[str]:
        lines = [f"{name:<11}{value}" for name, value in self.versions.items()] + [""]
        for check in self.checks:
            outcome = f"ok      {check.claim}" if check.works else f"FAILED  wanted: {check.claim}"
            lines.append(f"{check.name:<17}{outcome}")
        lines += [f"unavailable with this torch: {feature}" for feature in self.missing_features]
        lines += ["", "What a stack does without, on any machine:"]
        lines += [f"  {name:<20}{', '.join(lacks)}" for name, lacks in STACK_LIMITS.items()]
        if self.log:
            lines += ["", "The job's last output:", *(f"  {line}" for line in self.log)]
        return lines


def examine() -> Examination:
    torchrun_command()  # Says so in one line if there is no torch.
    with tempfile.TemporaryDirectory(prefix="gradaudit-doctor-") as name:
        folder = Path(name)
        status = _run_faulty_job(folder)
        log = (folder / "log.txt").read_text(errors="replace").splitlines()
        ranks = [json.loads(path.read_bytes()) for path in sorted(folder.glob("rank*.json"))]
        report, store = folder / "report.json", folder / ".gradaudit"
        incidents = json.loads(report.read_bytes()) if report.exists() else []
        runs = []
        if (store / "store").exists():
            with Source(dir=store).open() as queries:
                runs = queries.runs()
    checks = _judge(status, runs, incidents, ranks)
    facts = ranks[0] if ranks else {}
    return Examination(
        versions={"gradaudit": version("gradaudit"), "python": platform.python_version()}
        | {name: facts.get(name, "unknown") for name in ("torch", "device", "backend")}
        | {name: version(name) for name in ("grpcio", "protobuf")},
        checks=checks,
        missing_features=facts.get("missing_features", []),
        log=[] if all(check.works for check in checks) else log[-_LOG_LINES:],
    )


def _run_faulty_job(folder: Path) -> int:
    # The agent blames only the user's own files, which an installed one is not.
    shutil.copy(_FAULTY_JOB, folder)
    # The planted faults must reach no shared auditor and page nobody.
    env = {name: value for name, value in os.environ.items() if not name.startswith("GRADAUDIT_")}
    env |= {"GLOO_SOCKET_IFNAME": _LOOPBACK, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "gradaudit_cli", "run", "--report", "report.json"]
    command += ["--on-nonfinite", "skip", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", "2", _FAULTY_JOB.name]
    with (
        (folder / "log.txt").open("wb") as log,
        subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log) as job,
    ):
        try:
            return job.wait(_JOB_SECONDS)
        except subprocess.TimeoutExpired:
            job.terminate()
            return job.wait()


def _judge(
    status: int, runs: list[Document], incidents: list[Document], ranks: list[Document]
) -> list[Check]:
    by_kind = {incident["kind"]: incident for incident in incidents}
    nonfinite = by_kind.get("nonfinite", {})
    op = nonfinite.get("cause", {}).get("op") or ""

    def names_its_line(kind: str) -> bool:
        site = by_kind.get(kind, {}).get("cause", {}).get("site")
        lines = dict(enumerate(_FAULTY_JOB.read_text().splitlines(), 1))
        return bool(site) and lines.get(site["line"], "").endswith(f"# fault: {kind}")

    return [
        Check("job", status == 0, "two ranks train to the end"),
        Check(
            "attach",
            [(run["ranks"], run["agent_errors"]) for run in runs] == [(2, 0)],
            "both ranks report to an auditor, with no error in the agent",
        ),
        Check(
            "origin",
            (nonfinite.get("origin_ranks"), nonfinite.get("step")) == ([1], 2),
            "a NaN is traced to its rank and step",
        ),
        Check(
            "cause",
            "sqrt" in op.lower() and names_its_line("nonfinite"),
            "its operation and line are named",
        ),
        Check(
            "in-place writer",
            names_its_line("version_conflict"),
            "the line that overwrote a saved tensor is named",
        ),
        Check("deep audit", "silent_mutation" in by_kind, "a write that autograd misses is found"),
        Check(
            "skip",
            [rank["weights_finite"] for rank in ranks] == [True, True],
            "--on-nonfinite skip keeps the weights finite",
        ),
    ]
