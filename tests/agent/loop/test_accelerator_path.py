"""What differs on an accelerator, brought about on a CPU. `backends/test_cuda.py` needs a GPU."""

import threading

import pytest
import torch

from agent.findings import Around, batch, source_of, train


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
