"""`gradaudit check`, `--fail-on` and the pytest fixture, as a person or a CI job uses them."""

import json
import re
import subprocess
import sys

import pytest

from cli.harness import TWO_RANKS, environment, gradaudit

MODEL = """\
import os
import torch
from torch import nn


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.saved_tensors[0] * float(os.environ["SLOPE"])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        return self.last(Square.apply(self.first(x))).square().mean()

"""
TRAINING = """
model = Net()
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(int(os.environ["RANK"]))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
try:
    for step in range(int(os.environ.get("UPDATES", 1000))):
        for _ in range(7):
            model(torch.randn(8, 4)).backward()
        print("update", step, flush=True)
        if os.environ.get("POISON"):
            model.last.bias.grad.fill_(float("nan"))
        optimizer.step()
        optimizer.zero_grad()
finally:
    torch.save(model.state_dict(), "final.pt")
"""
TESTS = """
def test_gradients(gradaudit_check):
    handle = gradaudit_check(model := Net())
    model(torch.randn(8, 4)).backward()
    assert [each["kind"] for each in handle.incidents] == ["wrong_gradient"]
    assert handle.incidents[0]["cause"]["op"] == "Square"
"""
CHECK = ("check", "--steps", "5", "--report", "report.json", "--", sys.executable)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.py").write_text(MODEL + TRAINING)
    return tmp_path


def results(output):
    return {
        claim: result for result, claim in re.findall(r"(passed|failed|not run) +([^:\n]+)", output)
    }


def test_a_right_job_passes_and_is_ended_before_it_saves(folder):
    result = gradaudit(folder, *CHECK, "train.py", SLOPE="2")
    assert result.returncode == 0, result.stderr
    assert (result.stdout.count("update"), (folder / "final.pt").exists()) == (5, False)
    listed = results(result.stderr)
    assert listed["custom backwards match their forwards"] == "passed"
    assert listed["clipping uses the true norm"] == "not run"
    assert "failed" not in listed.values()


def test_a_wrong_one_fails_on_two_ranks_after_its_updates(folder):
    launcher = ("-m", "torch.distributed.run", *TWO_RANKS)
    result = gradaudit(folder, *CHECK, *launcher, "train.py", SLOPE="1")
    assert result.returncode == 87, result.stderr
    assert (result.stdout.count("update"), (folder / "final.pt").exists()) == (10, False)
    assert results(result.stderr)["custom backwards match their forwards"] == "failed"
    (incident,) = json.loads((folder / "report.json").read_text())
    assert (incident["kind"], incident["cause"]["op"]) == ("wrong_gradient", "Square")


@pytest.mark.slow
@pytest.mark.parametrize(("poison", "status"), [("", 0), ("1", 87)])
def test_fail_on_turns_an_incident_into_a_status(folder, poison, status):
    command = ("exec", "--fail-on", "error", "--", sys.executable, "train.py")
    result = gradaudit(folder, *command, SLOPE="1", UPDATES="3", POISON=poison)
    assert (result.returncode, (folder / "final.pt").exists()) == (status, True), result.stderr
    assert ("not checked" in result.stderr) == (not poison)


def test_a_job_that_fails_keeps_its_status_and_one_that_never_trains_does_not_pass(folder):
    assert gradaudit(folder, *CHECK, "-c", "raise SystemExit(7)").returncode == 7
    assert gradaudit(folder, *CHECK, "-c", "pass").returncode == 87


def test_the_fixture_lets_a_test_assert_on_findings(tmp_path):
    (tmp_path / "test_model.py").write_text(MODEL + TESTS)
    command = [sys.executable, "-m", "pytest", "-p", "gradaudit_cli.pytest_plugin", "test_model.py"]
    env = environment(SLOPE="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
