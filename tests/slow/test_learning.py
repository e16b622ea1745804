"""Whole jobs that learn nothing or diverge, and some that learn well and must get no warning."""

import subprocess
import sys
from pathlib import Path

import pytest

from cli.harness import environment, gradaudit, in_process, query

JOBS = Path(__file__).parent / "jobs"


def audit(folder, script, *arguments):
    command = ("exec", "--", sys.executable, JOBS / script, *arguments)
    result = gradaudit(folder, *command, HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stderr
    assert "internal error" not in result.stderr
    return result.stderr


def alarms(folder):
    found = query(folder, "incidents")
    return [(each["kind"], each["summary"]) for each in found if each["severity"] != "info"]


def test_grpo_with_a_reward_that_never_fires(tmp_path):
    pytest.importorskip("trl")
    writer = [sys.executable, JOBS / "tiny_model.py", tmp_path / "model"]
    subprocess.run(writer, env=environment(), check=True)
    audit(tmp_path, "grpo.py", "model")
    summary = "the loss is 0, and the gradient is 0 in every step"
    assert alarms(tmp_path) == [("not_learning", summary)]


def test_t5_with_every_label_masked(tmp_path):
    audit(tmp_path, "masked_t5.py")
    summary = "every label is ignored, so the gradient is 0 in every step"
    assert alarms(tmp_path) == [("not_learning", summary)]


@pytest.mark.parametrize("algorithm", ["PPO", "SAC", "DQN"])
def test_stable_baselines_prints_no_warning(tmp_path, algorithm):
    pytest.importorskip("stable_baselines3")
    said = audit(tmp_path, "baselines.py", algorithm, 2)
    assert "no errors or warnings" in said
    assert "warning:" not in said


def test_a_sweep_is_summed_up_trial_by_trial(tmp_path):
    said = audit(tmp_path, "sweep.py")
    trial = f"Sequential #2 (lr 0.6, built at {JOBS / 'sweep.py'}:10)"
    assert f"{trial}: nonfinite (weights poisoned)\n" in said
    assert "probably an effect of the stale_gradient" in said
    assert "are poisoned" not in said
    assert query(tmp_path, "runs")[0]["poisoned"] is None
    layers = query(tmp_path, "layers", "latest")
    rates = {each["trial"]["number"]: each["trial"]["learning_rate"] for each in layers}
    assert rates == {1: 0.01, 2: 0.6, 3: 0.05, 4: 0.02}
    assert "Sequential #4 (lr 0.02, " in in_process(tmp_path, "layers", "latest").stdout
