"""A capsule replays with no process group, and runs the code as it is after an edit."""

import importlib.util
import io
import os
import sys
from pathlib import Path

import pytest
import torch

from agent.findings import train
from gradaudit.capsule.replay import replay_capsule

SCRIPT = """
import dataclasses

import torch
from torch import nn

SHIFT = 0.0


@dataclasses.dataclass
class Settings:
    gain: float = 2.0


class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.settings = Settings()
        self.recurrent = nn.LSTM(4, width)
        self.norm = nn.Sequential(nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 4))
        self.act = torch.nn.functional.gelu

    def forward(self, x):
        h = self.act(self.norm(self.recurrent(x)[0])) * self.settings.gain
        return h * x / (x.sum(1, keepdim=True) + 1.0)


def loss(out, x):
    lengths = out.square().sum(1) + SHIFT
    return lengths.sqrt().mean()
"""
IN_THE_MODEL = SCRIPT.replace("+ 1.0)", "+ 0.0)").replace("SHIFT = 0.0", "SHIFT = 1.0")


@pytest.fixture
def capsule_of(solo, tmp_path, monkeypatch):
    script = tmp_path / "train.py"

    def run(source, width=4, **options):
        script.write_text(source)
        spec = importlib.util.spec_from_file_location("__main__", script)
        monkeypatch.setitem(
            sys.modules, "__main__", module := importlib.util.module_from_spec(spec)
        )
        monkeypatch.setattr(sys, "path", list(sys.path))
        spec.loader.exec_module(module)
        train(solo.wrap(module.Net(width), **options), module.loss)
        # Importing this as it stands would train again, which a replay must not do.
        script.write_text(source + "\nraise SystemExit(torch.distributed.get_rank())\n")
        return Path(solo.only_finding().evidence.capsule), script

    return run


def edit(script, old, new):
    assert old in script.read_text()
    script.write_text(script.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("source", "said", "old", "new"),
    [
        (IN_THE_MODEL, "0 by 0", "+ 0.0)", "+ 1e-6)"),
        (SCRIPT, "infinite slope", "lengths.sqrt()", "(lengths + 1e-6).sqrt()"),
        (SCRIPT, "infinite slope", "SHIFT = 0.0", "SHIFT = 1e-6"),
    ],
    ids=["model", "loss", "constant"],
)
def test_it_is_reproduced_and_then_gone(capsule_of, source, said, old, new):
    capsule, script = capsule_of(source)
    status, message = replay_capsule(capsule, debug=False)
    assert (status, said in message, "Only the op" in message) == (0, True, False), message
    edit(script, old, new)
    assert replay_capsule(capsule, debug=False).status == 3


def test_without_the_weights_only_the_op_is_replayed(capsule_of):
    capsule, _ = capsule_of(IN_THE_MODEL, width=300, capsule_mb=1)
    assert capsule.stat().st_size < 1 << 20
    status, message = replay_capsule(capsule, debug=False)
    assert (status, "Only the op" in message, "size limit" in message) == (0, True, True)


def test_without_the_script_only_the_op_is_replayed(capsule_of):
    capsule, script = capsule_of(IN_THE_MODEL)
    script.unlink()
    status, message = replay_capsule(capsule, debug=False)
    assert (status, "Only the op" in message) == (0, True)


@pytest.mark.parametrize(
    ("source", "local"), [(IN_THE_MODEL, "h"), (SCRIPT, "other")], ids=["forward", "backward"]
)
def test_the_debugger_stops_at_the_op(capsule_of, monkeypatch, source, local):
    capsule, _ = capsule_of(source)
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"p len({local}), sorted(operands)\nc\n"))
    monkeypatch.setattr(sys, "__stdout__", shown := io.StringIO())
    assert replay_capsule(capsule, debug=True).status == 0
    assert "train.py(" in shown.getvalue()
    assert "(6, ['input', 'other'])" in shown.getvalue()


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_file_that_is_no_capsule_is_refused_without_running_it(tmp_path):
    torch.save({"format": 1, "step": Payload(tmp_path / "ran")}, tmp_path / "pickled")
    torch.save({"format": 2}, tmp_path / "newer")
    (tmp_path / "cut").write_bytes((tmp_path / "newer").read_bytes()[:100])
    for name, reason in [
        ("pickled", "not a capsule"),
        ("newer", "upgrade"),
        ("cut", "damaged"),
        ("absent", "cannot read"),
    ]:
        status, message = replay_capsule(tmp_path / name, debug=False)
        assert (status, reason in message) == (4, True), message
    assert not (tmp_path / "ran").exists()
