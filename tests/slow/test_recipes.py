"""The quiet faults, and healthy training that resembles them, under each back end."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest

from cli.harness import TWO_RANKS, gradaudit

SCRIPT = Path(__file__).parents[1] / "agent" / "jobs" / "recipes.py"
BACKENDS = ["single", "ddp", "fsdp2"]


def blames(folder, backend, *faults):
    if "zero" in backend and importlib.util.find_spec("deepspeed") is None:
        pytest.skip("needs deepspeed")
    report = ("--report", "report.json")
    alone = ("exec", *report, "--", sys.executable)
    launcher = alone if backend == "single" else ("run", *report, *TWO_RANKS)
    result = gradaudit(folder, *launcher, SCRIPT, backend, *faults, DS_ACCELERATOR="cpu")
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


def test_stuck_parameters_and_stale_gradients_under_fsdp1(tmp_path):
    found = blames(tmp_path, "fsdp1", "stuck_parameter", "stale_gradient")
    assert [each[:2] for each in found] == [("stale_gradient", 1), ("stuck_parameter", 0)]


@pytest.mark.parametrize("backend", ["fsdp2", "fsdp1", "zero2", "zero3"])
def test_shared_batches_of_a_sharded_model(tmp_path, backend):
    assert blames(tmp_path, backend, "duplicate_data") == [("duplicate_data", 0, [0, 1], None)]


@pytest.mark.parametrize("backend", ["fsdp1", "zero2", "zero3"])
def test_healthy_recipes_that_the_stack_allows(tmp_path, backend):
    assert blames(tmp_path, backend, "lora", "experts", *["gan"] * (backend == "fsdp1")) == []
