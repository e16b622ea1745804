"""CUDA graphs and device-side asserts, with stand-ins for both on a CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from agent.findings import Around, batch, source_of, train
from gradaudit.hooks import route
from gradaudit.hooks.route import ROUTE


class Kernels(TorchDispatchMode):
    """It notes each kernel, refuses to read a value, and undoes its writes at the end."""

    def __init__(self):
        super().__init__()
        self.noted, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "the capture is invalid"
        if op._schema.is_mutable:
            self.overwritten += [(each, each.clone()) for each in tree_leaves(args[0])]
        result = op(*args, **(kwargs or {}))
        if op.namespace == "aten" and not op.is_view:
            self.noted.append((op, args, kwargs or {}, result))
        return result


class OnTheCpu:
    def capture_begin(self, *args, **kwargs):
        self.kernels = Kernels().__enter__()

    def capture_end(self):
        self.kernels.__exit__(None, None, None)
        for tensor, before in reversed(self.kernels.overwritten):
            tensor.data.copy_(before)

    @torch.no_grad()
    def replay(self):
        with torch._C.DisableTorchFunction():
            for op, args, kwargs, result in self.kernels.noted:
                again = op(*args, **kwargs)
                for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                    if old is not new:
                        old.data.copy_(new)


class Graph(torch.cuda.CUDAGraph, OnTheCpu):
    _tracker = None

    def __new__(cls):
        return object.__new__(cls)

    def __init__(self):
        pass

    __del__ = __init__


@pytest.fixture
def captured(monkeypatch):
    """A real capture takes in the agent's kernels, which hide from a dispatch mode."""
    monkeypatch.setattr(route, "count_dispatch_modes", int)

    def capture(model):
        optimizer, x, graph = train(model, steps=2), batch(0), Graph()
        optimizer.zero_grad()
        graph.capture_begin()
        model(x).square().mean().backward()
        optimizer.step()
        graph.capture_end()
        return graph, x, optimizer

    return capture


def divide(h, x):
    return h / x  # fault


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real one is tested")
@pytest.mark.parametrize("steps", [6, 9])
def test_a_step_that_replays_a_graph_is_audited_with_no_wait(alone, device, captured, steps):
    graph, x, _optimizer = captured(_model := Around(divide))
    for step in range(2, steps):
        x.copy_(batch(step, zero_at=5))
        graph.replay()
    finding = alone.only_finding()
    assert (finding.step, finding.count, finding.evidence.weights_poisoned) == (5, steps - 5, True)
    assert "CUDA graph" in finding.evidence.notes[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real one is tested")
def test_a_graph_of_a_model_that_has_never_trained_is_declared(alone, monkeypatch, caplog):
    monkeypatch.setattr(route, "count_dispatch_modes", int)
    _optimizer, graph = train(Around(), steps=1), Graph()
    graph.capture_begin()
    Around()(torch.ones(2, 4)).sum().backward()
    graph.capture_end()
    assert "reaches no model that has trained" in caplog.text


class Asserting(TorchDispatchMode):
    """It notes each operation that is given a NaN outside a replay, as the device would."""

    def __init__(self):
        super().__init__()
        self.tripped = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.__name__.partition(".")[0] in ("binary_cross_entropy", "multinomial"):
            if args[0].isnan().any():
                self.tripped.append(ROUTE.receiver.replaying)
        return op(*args, **(kwargs or {}))


def by_function(out, x):
    return F.binary_cross_entropy(out.sigmoid(), torch.ones(6, 4))


def by_module(out, x):
    return nn.BCELoss()(out.sigmoid(), torch.ones(6, 4))


def by_sampling(out, x):
    with torch.no_grad():
        actions = torch.multinomial(out.softmax(1), 1)
    return out.gather(1, actions).mean()


def zero_by_zero(h, x):
    return h * x / x.sum(1, keepdim=True)  # fault


@pytest.mark.parametrize("loss", [by_function, by_module, by_sampling])
def test_a_nan_is_diagnosed_before_the_device_asserts_on_it(either, device, monkeypatch, loss):
    monkeypatch.setattr(route, "count_dispatch_modes", int)
    with Asserting() as asserting:
        train(either.wrap(Around(zero_by_zero)), loss, steps=3)
        finding = either.only_finding()
    assert (finding.step, finding.cause.op, asserting.tripped) == (2, "div", [False])
    assert "# fault" in source_of(finding.cause.site)


def test_a_nan_in_a_rollout_is_diagnosed_when_the_script_reads_its_actions(either, device):
    _optimizer = train(model := either.wrap(Around(zero_by_zero)), steps=2)
    with torch.no_grad():
        torch.multinomial(model(batch(2)).softmax(1), 1).tolist()
    finding = either.only_finding()
    assert "# fault" in source_of(finding.cause.site)
    assert "an assert of multinomial" in finding.evidence.notes[-1]


@pytest.mark.parametrize("loss", [by_function, by_module, by_sampling])
def test_such_operations_give_a_healthy_run_the_same_bits_with_no_wait(either, device, loss):
    def run(wrap):
        torch.manual_seed(0)
        train(wrap(net := Around()), loss, steps=40)
        return net.first.weight

    audited, waits = run(either.wrap), device.idle_waits
    assert (either.findings(), waits < 8) == ([], True)
    assert torch.equal(audited, run(either.unaudited))
