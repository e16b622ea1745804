"""Spikes planted at random on two ranks. `PLANTED_SPIKES=500 pytest -s` prints the outcomes."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest

from agent.conftest import torchrun  # noqa: F401

SCRIPT = Path(__file__).parent / "jobs" / "planted_spikes.py"


@pytest.mark.timeout(1800)
def test_planted_spikes_get_their_cause_and_never_a_wrong_one(torchrun, tmp_path):  # noqa: F811
    count, seed = int(os.environ.get("PLANTED_SPIKES", "60")), os.environ.get("PLANTED_SEED", "0")
    torchrun(SCRIPT, seed, count, plain=True, patience=15)
    ranks = [json.loads((tmp_path / f"outcomes-{rank}.json").read_text()) for rank in (0, 1)]
    both = [set(each) for each in zip(*ranks, strict=True)]
    outcomes = Counter(" and ".join(sorted(each - {"right"})) or "right" for each in both)
    print(dict(outcomes))
    assert set().union(*both) <= {"right", "unexplained", "missed"}
    assert outcomes["right"] >= 0.9 * count
