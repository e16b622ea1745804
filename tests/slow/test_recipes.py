"""The quiet faults, and healthy training that resembles them, under each back end."""

import json
import sys
from pathlib import Path

import pytest

from cli.harness import TWO_RANKS, gradaudit

SCRIPT = Path(__file__).parents[1] / "agent" / "jobs" / "recipes.py"
BACKENDS = ["single", "ddp", "fsdp2"]


def blames(folder, backend, *faults):
    report = ("--report", "report.json")
    alone = ("exec", *report, "--", sys.executable)
    launcher = alone if backend == "single" else ("run", *report, *TWO_RANKS)
    result = gradaudit(folder, *launcher, SCRIPT, backend, *faults)
    assert result.returncode == 0, result.stderr
    assert "internal error" not in result.stderr, result.stderr
    incidents = json.loads((folder / "report.json").read_text())
    return sorted(
        (i["kind"], i["step"], i["origin_ranks"], i["cause"]["tensor"]) for i in incidents
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_healthy_recipes_raise_no_alarm(tmp_path, backend):
    assert blames(tmp_path, backend) == []


@pytest.mark.parametrize("backend", BACKENDS)
def test_stuck_parameters_and_stale_gradients(tmp_path, backend):
    ranks = [0] if backend == "single" else [0, 1]
    assert blames(tmp_path, backend, "stuck_parameter", "stale_gradient") == [
        ("stale_gradient", 1, ranks, "0.weight"),
        ("stuck_parameter", 0, ranks, "0.weight"),
    ]


def test_shared_batches_under_fsdp2(tmp_path):
    assert blames(tmp_path, "fsdp2", "duplicate_data") == [("duplicate_data", 0, [0, 1], None)]
