"""What the agent costs and touches when nothing is wrong. Times belong to the benchmark."""

import gc
import signal
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile

import gradaudit
from agent.findings import Around, batch, train
from gradaudit import torch_internals
from gradaudit.backends.base.buckets import Buckets
from gradaudit.guard import ERRORS
from gradaudit.measure.transfer import Transfer
from gradaudit.options import OptionError, Options
from gradaudit.startup import patches
from gradaudit.startup.attachment import ATTACHMENT


def test_no_activation_outlives_its_last_use(solo):
    model = solo.wrap(Around())
    out = model(batch(0))
    middle = out + 1
    gone = weakref.ref(middle)
    loss = (middle + 1).sum()
    del middle
    assert gone() is None
    loss.backward()


def test_forwards_without_a_backward_do_not_pile_up(solo):
    model, total = solo.wrap(Around(), deep_every=1), 0
    for _ in range(1000):
        total = total + model(batch(0)).sum().item()
    assert len(ATTACHMENT.agent.recorder.log.entries) < 400


def peak_bytes(action):
    with profile(profile_memory=True) as profiled:
        action()
    events = profiled.profiler.kineto_results.events()
    level = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            level += event.nbytes()
            peak = max(peak, level)
    return peak


def test_a_replay_needs_at_most_a_tenth_more_memory_than_the_step(solo):
    blocks = [layer for _ in range(40) for layer in (nn.Linear(128, 128), nn.Tanh())]
    model = solo.wrap(nn.Sequential(*blocks), capsule_mb=0)

    def step(gate):
        model.zero_grad()
        (model(torch.ones(1024, 128)) * gate).abs().sqrt().mean().backward()

    step(1.0), step(1.0)
    healthy, faulty = peak_bytes(lambda: step(1.0)), peak_bytes(lambda: step(0.0))
    # The step's gradients are held meanwhile, as they are in any step that accumulates.
    gradients = sum(each.nbytes for each in model.parameters())
    assert solo.only_finding().cause.op == "SqrtBackward0"
    assert faulty <= 1.1 * (healthy + gradients)


def test_a_model_that_the_script_drops_is_freed(solo):
    solo.wrap(Around())
    dropped = solo.wrap(Around())
    train(dropped)
    weights = weakref.ref(dropped.module.first.weight)
    del dropped
    gc.collect()
    train(solo.wrap(Around()))
    gc.collect()
    assert weights() is None


def test_training_goes_on_unchanged_after_close(solo):
    def run(wrap):
        torch.manual_seed(0)
        model = wrap(Around())
        optimizer = train(model)
        solo.close()
        train(model, optimizer=optimizer)
        return model.module.first.weight

    assert torch.equal(run(solo.wrap), run(DistributedDataParallel))


def test_a_hook_that_was_registered_before_attach(solo):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    model = DistributedDataParallel(Around(lambda h, x: (h * x).abs().sqrt()))
    model.register_comm_hook(None, allreduce_hook)
    train(solo.attach(model))
    assert solo.only_finding().cause.op == "SqrtBackward0"


def test_a_second_hook_gets_pytorchs_own_error(solo):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    model = solo.wrap(Around())
    model.register_comm_hook(None, allreduce_hook)
    with pytest.raises(RuntimeError, match="only be called once"):
        model.register_comm_hook(None, allreduce_hook)


def test_an_object_that_the_loss_is_handed_is_never_copied(solo):
    closed = []

    class Writer:
        def __init__(self):
            self.last = torch.ones(1)

        def __del__(self):
            closed.append(1)

    def loss(out, writers):
        return out.sum() * writers[0].last

    writers = [Writer()]
    model = solo.wrap(Around())
    for step in range(2):
        loss(model(batch(step)), writers).backward()
    gc.collect()
    assert closed == []


@pytest.mark.filterwarnings("ignore")
def test_tracing_scripting_and_transforms_work_during_a_deep_audit(solo):
    def slope(x: torch.Tensor):
        return torch.autograd.grad([x.sum()], [x])[0]

    model = solo.wrap(
        Around(lambda h, x: h + torch.func.grad(lambda v: v.sin().sum())(x)), deep_every=1
    )
    out = model(batch(0))
    assert torch.jit.trace(nn.Linear(4, 4), batch(0))(batch(0)).shape == (6, 4)
    assert torch.jit.script(slope)(torch.ones(2, requires_grad=True)).tolist() == [1, 1]
    out.sum().backward()
    assert solo.findings() == []


def test_the_scripts_own_modes_unwind_as_before(solo):
    model = solo.wrap(Around(), deep_every=1)
    for step in range(2):
        with torch.device("cpu"), torch.overrides.BaseTorchFunctionMode():
            out = model(batch(step))
        with torch.device("cpu"):
            out.sum().backward()
    assert solo.findings() == []
    assert torch._C._len_torch_function_stack() == 0


def test_an_error_inside_the_agent_is_logged_once_and_counted(solo, monkeypatch, caplog):
    monkeypatch.setattr(Buckets, "scan", lambda *args: 1 / 0)
    model = solo.wrap(Around())
    train(model, steps=3)
    assert (ERRORS.count, caplog.text.count("internal error")) == (3, 1)
    assert model.module.first.weight.grad is not None
    ERRORS.count = 0


@pytest.mark.usefixtures("verdict_at_once")
def test_an_exception_of_the_scripts_signal_handler_is_not_absorbed(solo, monkeypatch):
    def preempted(number, frame):
        raise InterruptedError

    monkeypatch.setattr(Transfer, "read", lambda self: signal.raise_signal(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, preempted)
    try:
        with pytest.raises(InterruptedError):
            train(solo.wrap(Around()))
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_release_without_a_private_name_loses_one_feature(solo, monkeypatch, caplog):
    patches.uninstall()
    monkeypatch.setitem(torch_internals._NEEDS, torch_internals.REPLAY, ("_C._gone",))
    monkeypatch.setattr(torch_internals, "has", torch_internals.has.__wrapped__)
    train(solo.wrap(Around(lambda h, x: (h * x).abs().sqrt()), deep_every=1))
    finding = solo.only_finding()
    assert (finding.step, finding.cause.HasField("op")) == (2, False)
    assert "lacks what naming the operation and line needs" in caplog.text


def test_a_rank_imports_only_torch_grpc_and_protobuf(tmp_path):
    code = """
import sys, gradaudit
assert "torch" not in sys.modules
import torch
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
before = {name.partition(".")[0] for name in sys.modules} | set(sys.stdlib_module_names)
import socket
(refusing := socket.socket()).bind(("127.0.0.1", 0))
gradaudit.attach(model, auditor="%s:%d" % refusing.getsockname()).close()
print(*sorted({name.partition(".")[0] for name in sys.modules} - before))
"""
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    imported = {
        name
        for name in result.stdout.splitlines()[-1].split()
        if not name.startswith(("_", "cython"))
    }
    assert (
        {"grpc", "google"}
        <= imported
        <= {"grpc", "google", "gradaudit_protos", "grpc_health", "grpc_reflection"}
    )


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"on_nonfinite": "retry"}, "must be one of"),
        ({"deep_every": "often"}, "whole number"),
        ({"deep_every": -1}, "0 or more"),
        ({"auditor": "node-1"}, "HOST:PORT"),
        ({"ignore": "nonfinite"}, "KIND"),
        ({"deep": 1}, "unknown option 'deep'"),
    ],
)
def test_a_bad_option_names_its_cause(options, said):
    with pytest.raises(OptionError, match=said):
        Options.from_env({}, **options)


def test_on_several_ranks_attach_refuses_a_bare_module(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(TypeError, match="not Linear"):
        gradaudit.attach(nn.Linear(1, 1))
