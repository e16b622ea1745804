"""Training that something else than the script's own top level starts."""

import json
import subprocess
import sys

from cli.harness import GRADAUDIT, environment

TRAIN = """
import torch

def train(divisor):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(4):
        optimizer.zero_grad()
        (model(torch.ones(4)).sum() / (divisor if step == 3 else 1)).backward()
        optimizer.step()
"""


def run(folder, script, *command):
    (folder / "test_it.py").write_text(script)
    command = [GRADAUDIT, "exec", "--report", "report.json", "--", sys.executable, *command]
    result = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0 and "unknown" not in result.stderr, result.stderr
    (incident,) = json.loads((folder / "report.json").read_text())
    return incident


def test_the_workers_of_a_forked_pool_are_audited_though_their_parent_has_trained(tmp_path):
    pool = """
import multiprocessing
train(1)
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(train, [1, 1, 0, 1], chunksize=1)
"""
    incident = run(tmp_path, TRAIN + pool, "test_it.py")
    assert (incident["step"], incident["cause"]["site"]["line"]) == (3, 9)


def test_pytest_is_not_the_users_code(tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    (library / "trainer.py").write_text(TRAIN)
    test = """
import sys
sys.path.append("site-packages")
def test_it():
    import trainer
    trainer.train(0)
"""
    incident = run(tmp_path, test, "-m", "pytest", "-p", "no:cacheprovider", "test_it.py")
    files = [each["file"].rpartition("/")[2] for each in incident["evidence"]["stack"]]
    assert files == ["trainer.py", "test_it.py"]
