"""torchtitan 0.2.2's trainer, with its sequence and loss parallelism, checkpoints and clipping."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest

from agent.conftest import torchrun  # noqa: F401
from cli.harness import TWO_RANKS, gradaudit

pytestmark = [
    pytest.mark.timeout(0),  # Each job has a limit of its own.
    pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="needs torchtitan"),
]
SCRIPT = Path(__file__).parent / "jobs/torchtitan_on_cpus.py"
# The ranks, and the ways other than FSDP2, which takes those that are left.
MESHES = {"tensor": (2, ["tensor"]), "all three": (8, ["tensor", "pipeline"])}


@pytest.mark.parametrize("mesh", MESHES)
def test_a_planted_fault_is_named_and_skipped(request, tmp_path, mesh):
    ranks, ways = MESHES[mesh]
    request.getfixturevalue("torchrun")(
        SCRIPT,
        *(f"--parallelism.{way}_parallel_degree=2" for way in ways),
        ranks=ranks,
        options=("--on-nonfinite", "skip"),
        patience=8,
        HF_HUB_OFFLINE="1",
        HF_HOME=str(tmp_path / "cache"),
    )
    (incident,) = json.loads((tmp_path / "report.json").read_text())
    cause = incident["cause"]
    assert (incident["step"], incident["origin_ranks"]) == (2, [ranks - 1])
    assert (cause["op"], cause["module"]) == ("log", "layers.5.feed_forward.w1")
    assert SCRIPT.read_text().splitlines()[cause["site"]["line"] - 1].endswith("# fault")
    weights = [(tmp_path / f"weights-{rank}.json").read_text() for rank in range(ranks)]
    assert "NaN" not in "".join(weights)


@pytest.mark.parametrize("parts", [1, 2], ids=["fsdp2", "tensor"])
def test_check_raises_no_alarm(tmp_path, parts):
    command = (sys.executable, "-m", "torch.distributed.run", *TWO_RANKS, SCRIPT)
    option = f"--parallelism.tensor_parallel_degree={parts}"
    env = {"HEALTHY": "1", "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    result = gradaudit(tmp_path, "check", "--", *command, option, **env)
    assert (result.returncode, "internal error" in result.stderr) == (0, False), result.stderr
