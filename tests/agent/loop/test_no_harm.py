"""Healthy scripts end as they do without the agent."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from agent.findings import Around, batch, train
from cli.harness import GRADAUDIT, environment
from gradaudit.startup.attachment import ATTACHMENT

SCRIPT = Path(__file__).parents[1] / "jobs" / "ordinary_scripts.py"
SCRIPTS = """
profiled_with_stacks batches_from_a_worker batches_in_memory_that_is_then_closed scripted_code
swapped_parameters deleted_model
""".split()


def test_scripts_that_look_at_the_patches_or_at_what_is_held(tmp_path):
    def run(*launcher):
        command = [*launcher, sys.executable, SCRIPT, *SCRIPTS]
        env = environment()
        return subprocess.Popen(command, cwd=tmp_path, env=env, stdout=-1, stderr=-1, text=True)

    jobs = run(), run(GRADAUDIT, "exec", "--")
    (plain, _), (audited, said) = (job.communicate(timeout=200) for job in jobs)
    assert (audited, len(plain.splitlines())) == (plain, len(SCRIPTS)), said
    assert "no errors or warnings" in said and "internal error" not in said, said


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_a_backward_that_creates_a_graph(either):
    def run(wrap):
        net = nn.PReLU()
        net.forward = lambda: net.weight.pow(2).sum()
        model = wrap(net)
        for _ in range(6):
            model().backward(create_graph=True)
        return net.weight.grad

    audited = run(either.wrap)
    assert either.findings() == []
    assert torch.equal(audited, run(either.unaudited))


def test_a_model_that_is_called_and_never_trained_leaves_no_record_behind(alone):
    """As in an actor-critic loop, where one network's forward has no backward of its own."""
    idle, model = nn.Linear(4, 4), Around()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (idle, model)]
    idle(batch(0))
    train(model, steps=300, optimizer=optimizers[1])
    assert len(ATTACHMENT.agent.recorder.log.entries) < 10
