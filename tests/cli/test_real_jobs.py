"""The command with torch and torchrun."""

import json
import signal

import pytest

from cli.harness import GRADAUDIT, TWO_RANKS, background, gradaudit, has_ended, query

TRAINING = """\
import torch
import torch.distributed as dist
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 1, bias=False)

    def forward(self, x):
        return self.linear(x).square().sqrt()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(5):
        optimizer.zero_grad()
        batch = torch.randn(8, 4) * ((step, dist.get_rank()) != (2, 1))
        model(batch).mean().backward()
        optimizer.step()
    print("trained to the end")
"""


@pytest.mark.slow
def test_stop_outlasts_restarts(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(TRAINING)
    flags = ("--on-nonfinite", "stop", "--report", "report.json", "--max-restarts", 3, *TWO_RANKS)
    result = gradaudit(tmp_path, "run", *flags, "train.py", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    assert result.returncode == 86, result.stderr
    assert "trained to the end" not in result.stdout
    (incident,) = json.loads((tmp_path / "report.json").read_text())
    assert (incident["origin_ranks"], incident["step"]) == ([1], 2)
    (run,) = query(tmp_path, "runs")
    assert (run["state"], run["attempts"], run["agent_errors"]) == ("stopped", 1, 0)


def test_the_scripts_own_flags_reach_it_and_term_ends_every_rank(tmp_path):
    script = "import sys, time; print(sys.argv[1:], flush=True); time.sleep(600)"
    (tmp_path / "train.py").write_text(script)
    # torchrun's script does not import from the working directory, and neither may `run`.
    (tmp_path / "argparse.py").write_text("raise SystemExit('imported by the launcher')")
    arguments = ["--name", "mine", "--help", "--", "--report"]
    with background(tmp_path, [GRADAUDIT, "run", *TWO_RANKS, "train.py", *arguments]) as wrapper:
        wrapper.wait_for(str(arguments))
        started = wrapper.descendants()
        wrapper.process.send_signal(signal.SIGTERM)
        assert wrapper.finish() == 1  # torchrun's own status after a signal
    assert all(map(has_ended, started))


def test_doctor_finds_what_it_plants_and_tells_nobody_else(tmp_path):
    result = gradaudit(tmp_path, "doctor", "--json", GRADAUDIT_ON_INCIDENT=f"touch {tmp_path}/page")
    examination = json.loads(result.stdout)
    assert [check["name"] for check in examination["checks"] if not check["works"]] == []
    assert (result.returncode, examination["missing_features"]) == (0, [])
    assert list(tmp_path.iterdir()) == []


def test_doctor_fails_where_the_agent_cannot_work(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise ImportError('this torch is broken')")
    result = gradaudit(tmp_path, "doctor", PYTHONPATH=str(tmp_path))
    assert result.returncode == 1
    assert "attach           FAILED" in result.stdout
    assert "this torch is broken" in result.stdout
    assert "pipelines           deep audits" in result.stdout
