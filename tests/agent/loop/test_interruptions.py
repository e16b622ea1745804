"""A script may catch Ctrl-C and train on, wherever in the agent that has arrived."""

import builtins
import gc
import inspect
import os
import random
import shutil
import signal
import sys
import time

import pytest
import torch
from torch import nn

from agent.findings import Around, batch, source_of
from gradaudit import sites
from gradaudit.deadline import is_diagnosing
from gradaudit.hooks.route import ROUTE


class Interrupter:
    """Python delivers a signal as a function begins, and after a function of C has returned."""

    def __init__(self, at=None):
        self.at, self.points = at, {}

    def __call__(self, frame, event, _argument):
        code = frame.f_code
        # What a profile function raises in a generator that resumes passes its handlers by.
        begins = event == "call" and not code.co_flags & inspect.CO_GENERATOR
        if (begins or event == "c_return") and sites.is_agent(code.co_filename):
            point = (os.path.basename(code.co_filename), frame.f_lineno, frame.f_lasti)
            self.points[point] = None
            if point == self.at:
                self.at = None
                signal.raise_signal(signal.SIGINT)


def middle(h, x):
    return (h * x).square().sqrt()  # fault


def shared_state():
    handlers = list(
        map(signal.getsignal, (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGRTMAX))
    )
    modes = torch._C._len_torch_dispatch_stack(), torch._C._is_torch_function_enabled()
    switches = torch.is_grad_enabled(), torch.autograd.is_multithreading_enabled(), is_diagnosing()
    return *handlers, *modes, *switches, sys.stdout.write, builtins.open, os.remove, random.random


def interrupt_and_plant(running, interrupter, what):
    """Interrupt one step, which may have a fault and so a replay. Then plant a new fault."""
    net = Around(middle)
    model = running.wrap(net, capsule_mb=0, deep_every=2 * (what == "deep audit"))
    optimizer, weights = torch.optim.SGD(net.parameters(), lr=0.01), net.state_dict()
    weights = {name: each.clone() for name, each in weights.items()}

    def step(x):
        optimizer.zero_grad()
        model(x / 2).square().mean().backward()
        nn.utils.clip_grad_norm_(net.parameters(), 10)
        optimizer.step()

    step(batch(0)), step(batch(1))
    before = shared_state()
    gc.disable()  # Python ignores what a finalizer raises.
    try:
        sys.setprofile(interrupter)
        step(batch(2 if what == "replay" else 3))
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
        gc.enable()
    assert shared_state() == before
    net.load_state_dict(weights)
    step(batch(0))
    assert (ROUTE.inside, ROUTE.updating, torch._C._len_torch_function_stack()) == (0, False, 1)
    planted = time.time()
    step(batch(2))
    (finding,) = [each for each in running.findings() if each.time > planted]
    shutil.rmtree(running.folder / "spool")
    assert "# fault" in source_of(finding.cause.site)


def try_points(running, what, most):
    interrupt_and_plant(running, Interrupter(), what)
    interrupt_and_plant(running, counter := Interrupter(), what)
    failed = {}
    for at in sorted(random.Random(0).sample(list(counter.points), min(most, len(counter.points)))):
        try:
            interrupt_and_plant(running, Interrupter(at), what)
        except Exception as error:
            failed[at] = repr(error)[:100]
            running.close()
    assert not failed, f"of {len(counter.points)} points: {failed}"


WHAT = ["step", "deep audit", "replay"]


@pytest.mark.parametrize("what", WHAT)
def test_a_fault_is_named_after_an_interruption(alone, what):
    try_points(alone, what, most=20)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("what", WHAT)
def test_a_fault_is_named_after_an_interruption_at_any_point(alone, what):
    try_points(alone, what, most=sys.maxsize)
