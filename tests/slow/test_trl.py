"""TRL's trainers with LoRA, on a model with one huge embedding row. It needs trl and peft."""

import importlib.util
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from cli.harness import TWO_RANKS, environment, gradaudit, in_process, query

JOBS = Path(__file__).parent / "jobs"
LAUNCHES = {
    "two ranks": ("run", "--on-nonfinite", "skip", *TWO_RANKS),
    "one process": ("exec", "--on-nonfinite", "skip", "--", sys.executable),
}

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("trl", "peft"))), reason="needs trl and peft"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("model")
    subprocess.run([sys.executable, JOBS / "tiny_model.py", folder], env=environment(), check=True)
    return folder


@pytest.mark.parametrize("script", ["sft.py", "dpo.py"])
@pytest.mark.parametrize("launch", LAUNCHES.values(), ids=LAUNCHES)
def test_the_models_line_is_shown_and_the_step_replays(model, tmp_path, launch, script):
    shutil.copy(JOBS / script, tmp_path)
    result = gradaudit(tmp_path, *launch, script, model, HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stderr
    assert "internal error" not in result.stderr

    shown = in_process(tmp_path, "show", "latest").stdout
    assert "--> transformers/models/opt/modeling_opt.py:" in shown
    assert "self.self_attn_layer_norm(hidden_states)" in shown
    assert "embed_tokens.weight holds 1e+30 in row" in shown
    assert "trainer.train()" in shown
    assert "frames of peft" in shown
    assert "site-packages" not in shown

    assert len([*(tmp_path / ".gradaudit/capsules").glob("*.capsule")]) == 2
    own = Path(query(tmp_path, "show", "latest")["evidence"]["capsule"])

    in_process(tmp_path, "export", "latest", "--tensors", "-o", "fault.zip")
    with zipfile.ZipFile(tmp_path / "fault.zip") as archive:
        assert own.name in archive.namelist()
    in_process(tmp_path, "clean", "--all")
    replayed = gradaudit(tmp_path, "replay", "fault.zip")
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr
    assert "modeling_opt.py" in replayed.stdout
    assert "Only the op" not in replayed.stdout
    mended = gradaudit(tmp_path, "replay", "fault.zip", "--set", "*.embed_tokens.weight=0.01")
    assert mended.returncode == 3, mended.stdout + mended.stderr


@pytest.mark.parametrize("trainer", ["sft", "dpo", "grpo", "lightning"])
def test_check_raises_no_alarm_and_ends_the_job_before_its_checkpoint(model, tmp_path, trainer):
    command = (sys.executable, JOBS / "healthy_trainers.py", trainer, model)
    result = gradaudit(tmp_path, "check", "--", *command, HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stderr
    assert "internal error" not in result.stderr
    assert "passed   the forward uses the updated weights" in result.stderr
    # Accelerate, under TRL, computes the norm itself and does not call `clip_grad_norm_`.
    assert trainer != "lightning" or "passed   clipping uses the true norm" in result.stderr
    assert not [*tmp_path.glob("out/checkpoint-*"), *tmp_path.glob("**/*.ckpt")]
