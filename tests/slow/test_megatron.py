"""Megatron-Core, as far as it runs with no GPU."""

import importlib.util
import json
from pathlib import Path

import pytest

from agent.conftest import torchrun  # noqa: F401

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs Megatron")
SCRIPT = Path(__file__).with_name("jobs") / "megatron_ddp.py"


def test_its_ddp_is_audited_through_main_grad(torchrun, tmp_path):  # noqa: F811
    torchrun(SCRIPT)
    (incident,) = json.loads((tmp_path / "report.json").read_text())
    assert (incident["step"], incident["origin_ranks"]) == (5, [1])
    assert (incident["cause"]["op"], incident["cause"]["module"]) == ("log", "")


def test_its_distributed_optimizer_is_declined(torchrun):  # noqa: F811
    assert "distributed optimizer are not supported" in torchrun(SCRIPT, "sharded").stderr
