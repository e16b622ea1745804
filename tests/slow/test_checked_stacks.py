"""`check` on models that are spread over ranks."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest

from agent.conftest import torchrun  # noqa: F401
from cli.harness import ROOT, TWO_RANKS, gradaudit

SCRIPT = Path(__file__).parent / "jobs/checked_stacks.py"
HAS_DEEPSPEED = importlib.util.find_spec("deepspeed") is not None
STACKS = [
    *"fsdp2 fsdp2_offloaded_in_bf16 fsdp1 tensor_parallel sequence_parallel gpipe".split(),
    *"zero1_in_bf16 zero2 zero3".split() * HAS_DEEPSPEED,
]


def test_a_wrong_backward_is_named_and_a_right_one_changes_no_bit(request, tmp_path):
    launch = request.getfixturevalue("torchrun")
    launch(SCRIPT, *STACKS, plain=True, patience=4, PYTHONPATH=str(ROOT / "tests"))
    for rank in range(2):
        for stack, runs in json.loads((tmp_path / f"results-{rank}.json").read_text()).items():
            assert runs["right"] == runs["plain"], stack
            named = {(kind, op) for kind, op, _ in runs["wrong"]["alarms"]}
            assert (named, runs["wrong"]["errors"]) == ({("wrong_gradient", "Tanh")}, 0), stack


@pytest.mark.parametrize("stack", ["tensor_parallel", *["zero3"] * HAS_DEEPSPEED])
def test_the_job_ends_after_its_updates(tmp_path, stack):
    launcher = (sys.executable, "-m", "torch.distributed.run", *TWO_RANKS)
    command = ("check", "--steps", "4", "--", *launcher, SCRIPT, "--one", stack)
    result = gradaudit(tmp_path, *command, PYTHONPATH=str(ROOT / "tests"))
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "step-0").read_text() in ("3", "4")
