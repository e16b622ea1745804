"""Spikes on real ranks: the vote, the rows, a peer's checkpoint, and the layers' history."""

import json
import subprocess

from agent.conftest import torchrun  # noqa: F401
from cli.harness import GRADAUDIT, environment


def test_corrupt_documents_are_skipped_as_by_hand_and_named(torchrun, tmp_path):  # noqa: F811
    torchrun("spikes.py", "by-hand", plain=True)
    torchrun("spikes.py", "audited", options=["--on-spike", "skip"])
    names = [f"{way}-{rank}" for way in ("by-hand", "audited") for rank in (0, 1)]
    assert len({(tmp_path / name).read_text() for name in names}) == 1
    incidents = sorted(json.loads((tmp_path / "report.json").read_text()), key=lambda x: x["step"])
    assert [(x["cause"]["rows"], x["origin_ranks"], x["skipped_steps"]) for x in incidents] == [
        ([493], [1], 1),
        ([650], [0], 1),
        ([807], [1], 1),
    ]

    def ask(*arguments):
        command = [GRADAUDIT, *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment(), text=True)

    shown = " ".join(ask("show", incidents[0]["id"]).split())
    assert "dataset[493]" in shown
    assert "step-50.pt (step 50) is the newest from before the fault" in shown
    layers = json.loads(ask("layers", "latest", "--json"))
    assert sorted(each["module"] for each in layers) == ["0", "1", "2"]
    for measure in ("gradient_norm", "weight_norm", "update_ratio"):
        assert all(len(x[measure]) == len(x["steps"]) > 10 and all(x[measure]) for x in layers)
    assert "WEIGHT NORM" in ask("layers", "latest")
