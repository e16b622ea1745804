"""What a healthy step costs on an accelerator, in counts. Times belong to the benchmark."""

import gc
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile

from gradaudit.measure.transfer import Transfer
from gradaudit.report.progress import Round
from gradaudit.tensors.values import host_bytes

VIEWS = ("view", "detach", "split", "slice", "select", "reshape", "alias", "permute", "aten::to")
READS = {"tolist", "numpy", "cpu"}


def trainer(wrap, layers, *, clipped=True, dtype=torch.float32):
    """Return one step of AdamW. Most layers are only summed, which keeps a long run short."""
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(layers))).to(dtype)
    parameters = list(net.parameters())
    net.forward = lambda x: net[0](x) * torch.cat(parameters).mean()
    model, x, y = wrap(net), torch.randn(8, 4).to(dtype), torch.randint(4, (8,))
    optimizer = torch.optim.AdamW(parameters, 1e-5, fused=True)

    def step():
        logits = model(x) if dtype == torch.float32 else model(x).float()
        F.cross_entropy(logits, y).backward()
        if clipped:
            nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def run(step, steps):
    for _ in range(steps):
        step()


def python_work(step, steps):
    counts = Counter()

    def count(frame, event, function):
        if event == "call" and "slow_device" not in frame.f_code.co_filename:
            counts["calls"] += 1
            on_device = frame.f_back.f_code is not Transfer.read.__code__
            counts["reads"] += frame.f_code is host_bytes.__code__ and on_device
        elif event == "c_call" and isinstance(getattr(function, "__self__", None), torch.Tensor):
            counts["reads"] += function.__name__ in READS and frame.f_code.co_name != "host_bytes"

    sys.setprofile(count)
    try:
        run(step, steps)
    finally:
        sys.setprofile(None)
    return counts


def device_work(step, steps):
    """An operation inside another is how a CPU does what an accelerator does in a few kernels."""
    with profile() as profiled:
        run(step, steps)
    counts, busy_until = Counter(), 0
    for event in sorted(profiled.profiler.kineto_results.events(), key=lambda e: e.start_ns()):
        name = event.name()
        counts["reads"] += name == "aten::_local_scalar_dense"
        counts["collectives"] += name.startswith("c10d::")
        if name.startswith("aten::") and event.start_ns() >= busy_until:
            busy_until = event.end_ns()
            counts["kernels"] += not any(view in name for view in VIEWS)
    return counts


def added(either, work, layers, steps, **options):
    """For each step, over the plain script's."""
    run(step := trainer(either.wrap, layers, **options), 40)
    counts = work(step, steps)
    assert either.findings() == []
    run(step := trainer(either.unaudited, layers, **options), 4)
    plain = work(step, 2)
    return {name: counts[name] / steps - plain[name] / 2 for name in counts}


# Periodic checks come at least every 512 steps.
@pytest.mark.parametrize(
    ("clipped", "steps"),
    [
        (False, 110),
        (True, 520),
        *(pytest.param(clipped, 2000, marks=pytest.mark.slow) for clipped in (False, True)),
    ],
)
def test_no_healthy_step_leaves_the_device_idle_or_reads_it(either, device, clipped, steps):
    run(step := trainer(either.wrap, 3, clipped=clipped), 3)
    device.idle_waits = 0
    assert python_work(step, steps)["reads"] == 0
    assert (device.idle_waits, either.findings()) == (0, [])


def test_a_step_adds_a_few_kernels_however_many_tensors_there_are(either, device):
    few, many = (added(either, device_work, layers, 200) for layers in (3, 20))
    assert (few["reads"], few["collectives"], many["reads"], many["collectives"]) == (0, 0, 0, 0)
    assert 0 < few["kernels"] < 24
    assert many["kernels"] < few["kernels"] + 1


@pytest.mark.parametrize("clipped", [False, True])
def test_bf16_norms_and_a_float32_loss_are_not_joined_in_one_call(
    either, device, monkeypatch, clipped
):
    """On a GPU, that call would take a kernel for each of its tensors."""
    run(step := trainer(either.wrap, 3, clipped=clipped, dtype=torch.bfloat16), 3)
    dtypes = []

    def noting(join):
        def noted(tensors, *args, **kwargs):
            dtypes.append({each.dtype for each in tensors})
            return join(tensors, *args, **kwargs)

        return noted

    for name in ("stack", "cat"):
        monkeypatch.setattr(torch, name, noting(getattr(torch, name)))
    run(step, 40)
    assert {torch.float32} in dtypes
    assert {len(each) for each in dtypes} == {1}


def test_a_step_adds_as_many_python_calls_however_many_modules_and_buffers_there_are(either):
    few, many = (added(either, python_work, layers, 400, clipped=False) for layers in (3, 100))
    assert 0 < few["calls"] < 240
    assert many["calls"] < few["calls"] + 10


def test_the_calls_of_a_step_do_not_grow_with_the_models_that_are_alive(alone):
    def calls(models):
        steps = [trainer(alone.wrap, 1) for _ in range(models)]
        for step in steps:
            run(step, 2)
        run(steps[-1], 40)
        return python_work(steps[-1], 100)["calls"]

    assert calls(300) < 1.1 * calls(30)


def test_the_calls_that_building_models_takes_grow_with_their_number_alone(alone):
    def calls(models):
        kept = []
        count = python_work(lambda: kept.append(trainer(alone.wrap, 1)) or kept[-1](), models)
        alone.close()
        return count["calls"]

    assert calls(300) < 11 * calls(30)


def test_a_late_step_takes_the_calls_and_the_memory_of_an_early_one(either, device):
    def look():
        calls = python_work(step, 512)["calls"]
        gc.collect()
        # Those wait for the reporter's thread, which takes them once a second.
        return calls, sum(type(each) is not Round for each in gc.get_objects())

    run(step := trainer(either.wrap, 3), 550)
    early = look()
    run(step, 1500)
    late = look()
    assert late[0] < 1.02 * early[0]
    assert late[1] < early[1] + 500
