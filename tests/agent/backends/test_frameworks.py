"""Unmodified scripts of the usual frameworks."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from cli.harness import environment, gradaudit

SCRIPT = Path(__file__).parents[1] / "jobs" / "frameworks.py"
FRAMEWORKS = ["trainer", "accelerate", "lightning", "lightning_manual", "inductor"]
slow = pytest.mark.slow


@pytest.fixture
def run(torchrun, tmp_path):
    def launch(framework, *options, plain=False, **env):
        name = framework.removesuffix("_manual")
        package = {"trainer": "transformers", "inductor": "torch"}.get(name, name)
        if importlib.util.find_spec(package) is None and not os.environ.get("CI"):
            pytest.skip(f"needs {package}")
        if name == "lightning":  # It starts its own ranks.
            command = ("exec", "--report", "report.json", *options, "--", sys.executable, SCRIPT)
            result = gradaudit(
                tmp_path, *command, framework, GRADAUDIT_DISABLE=str(int(plain)), **env
            )
            assert result.returncode == 0 and "internal error" not in result.stderr, result.stderr
        else:
            torchrun("frameworks.py", framework, options=options, plain=plain, **env)
        return (tmp_path / "result-1.json").read_text()

    return launch


@slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_fault_is_named_skipped_and_replayed(run, tmp_path, framework):
    assert "NaN" not in run(framework, "--on-nonfinite", "skip")
    (incident,) = json.loads((tmp_path / "report.json").read_text())
    assert (incident["step"], incident["global_step"], incident["origin_ranks"]) == (2, 2, [1])
    cause = incident["cause"]
    assert (cause["op"], cause["module"]) == ("div", "net" if "lightning" in framework else "")
    assert SCRIPT.read_text().splitlines()[cause["site"]["line"] - 1].endswith("# fault")
    replayed = gradaudit(tmp_path, "replay", incident["id"])
    assert (replayed.returncode, "Only the op" in replayed.stdout) == (0, False), replayed


@slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_healthy_run_has_the_same_weights_and_graphs(run, tmp_path, framework):
    assert run(framework, HEALTHY="1") == run(framework, plain=True, HEALTHY="1")
    assert json.loads((tmp_path / "report.json").read_text()) == []


def test_in_one_process_weights_are_bit_identical_and_a_fault_is_named(tmp_path):
    if not all(map(importlib.util.find_spec, ("transformers", "lightning"))) and not os.environ.get(
        "CI"
    ):
        pytest.skip("needs transformers and lightning")
    command = [sys.executable, SCRIPT.with_name("frameworks_alone.py")]
    ended = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results) == ["trainer", "lightning", "compiled"]
    for runs in results.values():
        assert runs["healthy"] == runs["plain"] | {"measured": True, "findings": []}
        ((step, global_step, op, line),) = runs["faulty"]["findings"]
        assert (step, global_step, op, line.endswith("# fault")) == (5, 5, "div", True)
