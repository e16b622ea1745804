"""Unmodified scripts of the usual frameworks. EVERY_STACK=1 adds the slow comparisons."""

import importlib.util
import json
import os
import sys
from pathlib import Path

import pytest

from cli.harness import gradaudit

SCRIPT = Path(__file__).parents[1] / "jobs" / "frameworks.py"
slow = pytest.mark.skipif(not os.environ.get("EVERY_STACK"), reason="set EVERY_STACK=1")


@pytest.fixture
def run(torchrun, tmp_path):
    def launch(framework, *options, plain=False, **env):
        package = {"trainer": "transformers", "inductor": "torch"}.get(framework, framework)
        if importlib.util.find_spec(package) is None and not os.environ.get("CI"):
            pytest.skip(f"needs {package}")
        if framework == "lightning":  # It starts its own ranks.
            command = ("exec", "--report", "report.json", *options, "--", sys.executable, SCRIPT)
            result = gradaudit(
                tmp_path, *command, framework, GRADAUDIT_DISABLE=str(int(plain)), **env
            )
            assert result.returncode == 0 and "internal error" not in result.stderr, result.stderr
        else:
            torchrun("frameworks.py", framework, options=options, plain=plain, **env)
        return (tmp_path / "result-1.json").read_text()

    return launch


@pytest.mark.parametrize(
    "framework", ["trainer", "accelerate", "lightning", pytest.param("inductor", marks=slow)]
)
def test_a_fault_is_named_skipped_and_replayed(run, tmp_path, framework):
    assert "NaN" not in run(framework, "--on-nonfinite", "skip")
    (incident,) = json.loads((tmp_path / "report.json").read_text())
    assert (incident["step"], incident["global_step"], incident["origin_ranks"]) == (2, 2, [1])
    cause = incident["cause"]
    assert (cause["op"], cause["module"]) == ("div", "net" if framework == "lightning" else "")
    assert SCRIPT.read_text().splitlines()[cause["site"]["line"] - 1].endswith("# fault")
    replayed = gradaudit(tmp_path, "replay", incident["id"])
    assert (replayed.returncode, "Only the op" in replayed.stdout) == (0, False), replayed


@slow
@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning", "inductor"])
def test_a_healthy_run_has_the_same_weights_and_graphs(run, tmp_path, framework):
    assert run(framework, HEALTHY="1") == run(framework, plain=True, HEALTHY="1")
    assert json.loads((tmp_path / "report.json").read_text()) == []
