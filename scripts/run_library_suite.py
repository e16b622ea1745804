"""Run a library's own tests plain and under `gradaudit exec`, and fail on any difference.

Usage: run_library_suite.py skorch|accelerate. The tests come from the library's source
distribution, at the version that is installed.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

# The files that train or run models, and need neither a network nor an accelerator.
SUITES = {
    "skorch": [
        "skorch/tests/callbacks",
        *(f"skorch/tests/test_{name}.py" for name in "net classifier regressor doctor".split()),
    ],
    "accelerate": [
        f"tests/test_{name}.py"
        for name in (
            "accelerator data_loader hooks kwargs_handlers memory_utils offload optimizer scheduler"
            " state_checkpointing utils"
        ).split()
    ],
}
EXEC = (str(Path(sys.executable).with_name("gradaudit")), "exec", "--")


def download(library: str, folder: Path) -> Path:
    wanted = f"{library}=={version(library)}"
    options = ["--quiet", "--no-deps", "--no-binary", library, "--dest", str(folder)]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, wanted], check=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    return folder / wanted.replace("==", "-")


def run(library: str, source: Path, *launcher: str) -> tuple[dict[str, str], str]:
    """Return each test's outcome, and all that was printed."""
    report = source / "outcomes.xml"
    report.unlink(missing_ok=True)
    options = ["-q", "--capture=tee-sys", "--override-ini=addopts=", f"--junitxml={report}"]
    command = [*launcher, sys.executable, "-m", "pytest", *options, *SUITES[library]]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, cwd=source, env=env, capture_output=True, text=True)
    outcomes = {}
    for case in ElementTree.parse(report).iter("testcase"):
        marks = (each.tag for each in case if each.tag in ("failure", "error", "skipped"))
        outcomes[f"{case.get('classname')}::{case.get('name')}"] = next(marks, "passed")
    return outcomes, result.stdout + result.stderr


def main(library: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        source = download(library, Path(folder))
        (plain, _), (audited, printed) = run(library, source), run(library, source, *EXEC)
    faults = [
        f"{name}: {plain.get(name)} plain, {audited.get(name)} audited"
        for name in sorted(plain | audited)
        if plain.get(name) != audited.get(name)
    ]
    faults += [line for line in printed.splitlines() if "internal error" in line]
    if " audited: " not in printed:
        faults.append("no model was audited")
    passed = sum(each == "passed" for each in plain.values())
    print(*faults, f"{passed} of {len(plain)} tests pass plain; {len(faults)} faults", sep="\n")
    return 1 if faults or not passed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
