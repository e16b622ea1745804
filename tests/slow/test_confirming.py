"""From a fault in a real library to a confirmed fix, through the real command."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from cli.harness import gradaudit, in_process, query

JOBS = Path(__file__).parent / "jobs" / "fixes"
QUIET = {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}


def ranks(count):
    return ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", count]


def fail(folder, script, *command, options=()):
    """Run the job. Return its incident, and the command that `show` offers."""
    shutil.copy(JOBS / script, folder)
    result = gradaudit(folder, "exec", *options, "--", *command, **QUIET)
    assert "internal error" not in result.stderr, result.stderr
    (incident,) = (each for each in query(folder, "incidents") if each["kind"] == "nonfinite")
    assert incident["step"] > 0
    shown = in_process(folder, "show", incident["id"]).stdout
    (offer,) = (line for line in shown.splitlines() if f"replay {incident['id']} -- " in line)
    return incident, shlex.split(offer.partition("gradaudit ")[2])


def statuses(folder, script, replay, *edits):
    """That of a replay after each edit."""
    source, found = (JOBS / script).read_text(), []
    for old, new in edits:
        assert old in source
        (folder / script).write_text(source.replace(old, new))
        result = gradaudit(folder, *replay, **QUIET)
        print(result.stdout, result.stderr[-2000:] * (result.returncode == 4))
        assert "internal error" not in result.stderr, result.stderr
        found.append(result.returncode)
    return found


# The right fix comes before the wrong one, so that no replay has yet reproduced the fault.
EPS = [("eps=0.0", "eps=1e-6"), ("eps=0.0", "eps=1e-60")]
STORIES = {
    "sentence_transformers": ("sentences.py", EPS),
    "torch_geometric": (
        "graphs.py",
        [("x=x,", "x=x.nan_to_num(),"), ("x=x,", "x=x.clamp(-9, 9),")],
    ),
    "stable_baselines3": ("policy.py", EPS),
    "diffusers": ("diffusion.py", [("5) / snr", "5) / (snr + 1)"), ("max=5", "max=1")]),
}


@pytest.mark.parametrize("library", STORIES)
def test_a_fix_is_confirmed(tmp_path, library):
    pytest.importorskip(library)
    script, edits = STORIES[library]
    _, replay = fail(tmp_path, script, sys.executable, script)
    assert statuses(tmp_path, script, replay, *edits) == [3, 0]


@pytest.mark.timeout(600)
def test_a_fault_on_one_of_four_sharded_ranks_is_replayed_on_two(tmp_path):
    script = "sharded_trainer.py"
    incident, _ = fail(tmp_path, script, *ranks(4), script)
    assert (len(incident["origin_ranks"]), incident["cause"]["rows"]) == (1, [37])
    assert len(list(tmp_path.glob(".gradaudit/capsules/*.shard"))) == 4
    assert in_process(tmp_path, "export", "latest", "--tensors", "-o", "fault.zip").returncode == 0
    assert in_process(tmp_path, "clean", "--all").returncode == 0
    assert list(tmp_path.glob(".gradaudit/capsules/*.shard")) == []
    replay = ["replay", "fault.zip", "--", *ranks(2), script]
    assert statuses(tmp_path, script, replay, *EPS) == [3, 0]


CELLS = [
    "import torch, gradaudit\nfrom torch import nn",
    """class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x) * x / (x.sum(1, keepdim=True) + 0.0)""",
    "model = Net(4, 4)\ngradaudit.attach(model)",
    """def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(4):
        x = torch.rand(6, 4) + 0.5
        x[3] *= step != 2
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()""",
    "train(model)",
]


def write_notebook(path, cells):
    code = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [code | {"id": str(at), "source": each} for at, each in enumerate(cells)]
    path.write_text(
        json.dumps({"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": cells})
    )


def test_a_notebook(tmp_path, monkeypatch):
    pytest.importorskip("nbclient")
    from jupyter_client.manager import start_new_kernel

    monkeypatch.setenv("JPY_SESSION_NAME", str(tmp_path / "work.ipynb"))
    manager, kernel = start_new_kernel(cwd=str(tmp_path))
    try:
        for cell in [*CELLS, "model = Net(4, 4)\ntrain(model)"]:
            assert kernel.execute_interactive(cell, timeout=100)["content"]["status"] == "ok"
        incidents = query(tmp_path, "incidents")
        shown = in_process(tmp_path, "show", incidents[-1]["id"]).stdout
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel()
    # The second model's fault is an incident of its own, or a recurrence of the first's.
    faults = [x["cause"]["site"] for x in incidents for _ in range(1 + x["recurrence_count"])]
    assert faults == [{"file": "Cell In[2]", "line": 3}] * 2
    replay = ["replay", incidents[-1]["id"], "--", "jupyter", "execute", "work.ipynb"]
    assert (shlex.join(replay) in shown, "ipykernel" in shown) == (True, False), shown
    plain = gradaudit(tmp_path, *replay[:2]).stdout
    assert ("in a notebook" in plain, shlex.join(replay) in plain) == (True, True), plain
    found = []
    for eps in ("1e-6", "1e-60"):
        write_notebook(tmp_path / "work.ipynb", [x.replace("+ 0.0", f"+ {eps}") for x in CELLS])
        result = gradaudit(tmp_path, *replay[:3], sys.executable, "-c", EXECUTE, "work.ipynb")
        print(result.stdout, result.stderr)
        found.append(result.returncode)
    assert found == [3, 0]


# As `jupyter execute`, which need not be on PATH.
EXECUTE = "from nbclient.cli import main; main()"
