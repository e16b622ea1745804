"""What differs on an accelerator, brought about on a CPU. `backends/test_cuda.py` needs a GPU."""

import threading
from collections import Counter

import pytest
import torch
from torch import nn
from torch.profiler import profile, record_function

from agent.findings import Around, batch, source_of, train
from gradaudit.measure import measurement

VIEWS = ("view", "detach", "split", "slice", "select", "reshape", "alias", "permute", "aten::to")


def count_work(profiled):
    """An operation inside another is how a CPU does what an accelerator does in a few kernels."""
    counts, busy_until = Counter(), 0
    for event in sorted(profiled.profiler.kineto_results.events(), key=lambda e: e.start_ns()):
        name = event.name()
        counts["host reads"] += name in ("aten::_local_scalar_dense", "host read")
        counts["collectives"] += name.startswith("c10d::")
        if name.startswith("aten::") and event.start_ns() >= busy_until:
            busy_until = event.end_ns()
            counts["kernels"] += not any(view in name for view in VIEWS)
    return counts


def work_of_a_step(wrap, tensors, warm_up):
    """Most of the model gets its gradient in one operation, which keeps the profile short."""
    net = nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(tensors // 2)))
    net.forward = lambda x: net[0](x) * torch.cat(list(net.parameters())).sum()
    model = wrap(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0, foreach=True)
    train(model, steps=warm_up, optimizer=optimizer)
    with profile() as profiled:
        train(model, steps=1, optimizer=optimizer)
    return count_work(profiled)


def test_a_healthy_step_adds_one_host_read_a_few_kernels_and_no_collective(either, monkeypatch):
    original = measurement.host_bytes

    def host_bytes(tensor):
        with record_function("host read"):
            return original(tensor)

    monkeypatch.setattr(measurement, "is_host", lambda device: False)
    monkeypatch.setattr(measurement, "host_bytes", host_bytes)
    added = []
    for tensors in (10, 1000):
        added.append(work_of_a_step(either.wrap, tensors, warm_up=18))
        assert either.findings() == []
        added[-1].subtract(work_of_a_step(either.unaudited, tensors, warm_up=2))
    assert added[0] == added[1]
    assert (added[0]["host reads"], added[0]["collectives"]) == (1, 0)
    assert 0 < added[0]["kernels"] <= 16


class Deeper(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, then):
        ctx.then = then
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.then()
        return None, None


@pytest.fixture
def hook_threads(monkeypatch):
    """Autograd hands a backward that is nested more than 60 deep to a thread of its own."""
    engine, threads = torch.autograd._engine_run_backward, set()

    def nested(depth, *args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            threads.add(threading.get_ident())
            return engine(*args, **kwargs)
        results = []
        with torch.enable_grad():
            seed = torch.ones((), requires_grad=True)
            root = Deeper.apply(seed, lambda: results.append(nested(depth + 1, *args, **kwargs)))
        engine((root,), (torch.ones(()),), False, False, (), True, True)
        return results[0]

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", lambda *a, **k: nested(0, *a, **k))
    return threads


def test_a_fault_is_named_and_skipped_with_hooks_on_autograds_own_thread(either, hook_threads):
    def middle(h, x):
        return (h * x).square().sqrt()  # fault

    net = Around(middle)
    train(either.wrap(net, on_nonfinite="skip", deep_every=1))
    finding = either.only_finding()
    assert hook_threads and threading.get_ident() not in hook_threads
    assert (finding.step, finding.cause.op, finding.cause.module) == (2, "SqrtBackward0", "")
    assert "# fault" in source_of(finding.cause.site)
    assert all(each.isfinite().all() for each in net.parameters())


@pytest.fixture
def recycled_nan():
    """In this mode torch fills each new tensor's memory with NaN."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def filled_in_parts(h, x):
    staging = torch.empty(6, 4)
    staging[:3] = h[:3]
    staging[3:] = h[3:]
    return staging


def half_used(h, x):
    cache = h.new_empty(12, 4)
    cache[:6] = h
    return cache[:6]


def written_by_out(h, x):
    return h * torch.add(x, 1, out=torch.empty_like(x))


@pytest.mark.parametrize("stage", [filled_in_parts, half_used, written_by_out])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_recycled_memory_that_nothing_reads_is_no_origin(either, recycled_nan, stage, where):
    def middle(h, x):
        h = stage(h, x)
        return h * x.log() if where == "forward" else (h * x).square().sqrt()  # fault

    train(either.wrap(Around(middle), deep_every=1))
    finding = either.only_finding()
    assert (finding.step, finding.cause.phase) == (2, where)
    assert "# fault" in source_of(finding.cause.site)


def test_recycled_memory_that_is_read_is_the_origin(either, recycled_nan):
    def middle(h, x):
        staging = torch.empty(6, 4)  # fault
        kept = x[:, 0] > 0
        staging[kept] = h[kept]
        return staging

    train(either.wrap(Around(middle)), batches=batch)
    finding = either.only_finding()
    assert (finding.step, "empty" in finding.cause.op) == (2, True), finding
    assert "# fault" in source_of(finding.cause.site)
    assert "read before it was written" in finding.summary
