"""A spike's row and checkpoint, under each framework's own loader and way of saving."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest

from cli.harness import gradaudit

SCRIPT = Path(__file__).parent / "jobs" / "rows_in_frameworks.py"
PACKAGES = {"trainer": "transformers", "lora": "peft"}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("framework", ["trainer", "lora", "accelerate", "lightning"])
def test_the_row_and_the_checkpoint_are_named(tmp_path, framework, ranks):
    if importlib.util.find_spec(package := PACKAGES.get(framework, framework)) is None:
        pytest.skip(f"needs {package}")
    torchrun = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks)
    how, launcher = ("run", torchrun) if ranks > 1 else ("exec", ("--", sys.executable))
    result = gradaudit(tmp_path, how, "--report", "report.json", *launcher, SCRIPT, framework)
    assert result.returncode == 0 and "internal error" not in result.stderr, result.stderr
    (incident,) = json.loads((tmp_path / "report.json").read_text())
    assert (incident["kind"], incident["step"]) == ("gradient_spike", 45)
    assert incident["origin_ranks"] == [ranks - 1]
    rows = [int((tmp_path / "row").read_text())]
    assert (incident["cause"]["phase"], incident["cause"]["rows"]) == ("input", rows), incident
    checkpoint = incident["checkpoint"]
    assert (Path(checkpoint["path"]).stem, checkpoint["step"]) == ("checkpoint-40", 40)
    assert incident["later_checkpoints"][0]["step"] == 60
