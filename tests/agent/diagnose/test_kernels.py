"""What GPU jobs run beside torch's own operations, brought about on a CPU."""

import itertools
import os
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.utils._pytree import tree_map_only

from agent.findings import Around, batch, source_of, train
from gradaudit.detectors.silent_mutation import SilentMutation
from gradaudit.hooks.route import ROUTE


def names(finding, phase, op):
    assert (finding.step, finding.cause.phase, finding.cause.op) == (2, phase, op), finding
    assert "# fault" in source_of(finding.cause.site)


def unseen(function, allocate, *operands):
    """Compute as a kernel does, into memory that torch has only allocated."""
    out = allocate(operands[0])
    with np.errstate(all="ignore"):
        out.numpy()[:] = function(*(each.detach().numpy() for each in operands))
    return out


def kernel(forward, backward, allocate):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return unseen(forward, allocate, x) * 1

        @staticmethod
        def backward(ctx, gradient):
            return unseen(backward, allocate, gradient, *ctx.saved_tensors)

    return Fused


@pytest.fixture(params=[torch.zeros_like, torch.empty_like])
def allocate(request):
    """In this mode, new memory holds NaN."""
    torch.use_deterministic_algorithms(True)
    yield request.param
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_kernel_that_passes_a_nan_on_is_not_blamed(either, allocate, phase):
    double = kernel(lambda x: 2 * x, lambda gradient, _: 2 * gradient, allocate)

    def middle(h, x):
        h = double.apply(h)
        h = h + (x - 0.1).log() if phase == "forward" else (h * x).square().sqrt()  # fault
        return double.apply(h)

    train(either.wrap(Around(middle)))
    names(either.only_finding(), phase, "log" if phase == "forward" else "SqrtBackward0")


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_kernel_that_makes_a_nan_is_blamed(either, allocate, phase):
    forward = (lambda x: x / np.abs(x)) if phase == "forward" else np.abs
    sign = kernel(forward, lambda gradient, x: gradient * x / np.abs(x), allocate)
    train(either.wrap(Around(lambda h, x: sign.apply(h * x))))  # fault
    names(either.only_finding(), phase, "Fused" if phase == "forward" else "FusedBackward")


def test_a_triton_kernel_is_named_with_the_line_that_launches_it(tmp_path):
    pytest.importorskip("triton")
    script = Path(__file__).parents[1] / "jobs" / "triton_kernel.py"
    env = os.environ | {"TRITON_INTERPRET": str(int(not torch.cuda.is_available()))}
    run = subprocess.run([sys.executable, script], cwd=tmp_path, env=env, capture_output=True)
    assert b"normalise gave NaN" in run.stderr and b"normalise[" in run.stderr, run.stderr.decode()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["compiled by itself", "in a compiled model", "eager"])
def test_a_fault_behind_flex_attention_is_named(alone, monkeypatch, how):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # It has no backward on CPUs.
    torch.compiler.reset()
    attend = flex.flex_attention
    attend = torch.compile(attend, backend="eager") if how == "compiled by itself" else attend

    def middle(h, x):
        h = attend(*[h[None, None]] * 3)[0, 0]
        return h / x  # fault

    net = Around(middle)
    train(torch.compile(net, backend="eager") if how == "in a compiled model" else net)
    names(alone.only_finding(), "forward", "div")


class Scaled(torch.Tensor):
    """Like a float8 tensor: it wraps its values and a scale, and has only a few operations."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=torch.float32)
        self.values8, self.scale = values, scale
        return self

    def __tensor_flatten__(self):
        return ["values8", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        assert op is torch.ops.aten.mm.default, f"{op} is not implemented"
        return op(*tree_map_only(cls, lambda each: each.values8.float() * each.scale, args))


class Float8Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        scale = x.abs().max() / 400
        return torch.mm(Scaled((x / scale).to(torch.float8_e4m3fn), scale), torch.eye(4))

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_a_value_is_followed_through_a_subclass_that_wraps_others(either):
    train(either.wrap(Around(lambda h, x: Float8Product.apply(h + (x - 0.1).log()))))  # fault
    names(either.only_finding(), "forward", "log")


class IntoMainGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        with np.errstate(all="ignore"):
            weight.main_grad.numpy()[:] += (gradient.numpy() * x.numpy() / x.numpy()).sum(0)
        return None, torch.zeros_like(weight)


def test_a_gradient_that_only_main_grad_holds_is_audited(alone):
    net = nn.PReLU(4)
    net.weight.main_grad = torch.zeros(4)
    net.forward = lambda x: IntoMainGrad.apply(x, net.weight)  # fault
    train(net, steps=3)
    names(alone.only_finding(), "backward", "IntoMainGradBackward")


def test_a_replay_that_runs_out_of_memory_takes_fewer_samples(either):
    def middle(h, x):
        if ROUTE.receiver.replaying and len(x) > 2:
            raise torch.OutOfMemoryError
        return (h * x).square().sqrt()  # fault

    train(either.wrap(Around(middle)))
    names(finding := either.only_finding(), "backward", "SqrtBackward0")
    assert list(finding.evidence.samples) == [3]


def test_a_nan_that_only_fewer_samples_give_is_not_blamed(either):
    def middle(h, x):
        if ROUTE.receiver.replaying and len(x) > 2:
            raise torch.OutOfMemoryError
        return (h * x).square().sqrt() * x[2:].mean()

    train(either.wrap(Around(middle)))
    assert either.only_finding().cause.op in ("", "SqrtBackward0")


def test_a_replay_that_runs_out_of_memory_keeps_what_backward_needs_on_the_host(either):
    def middle(h, x):
        if ROUTE.receiver.replaying and not ROUTE.receiver.offloads:
            raise torch.OutOfMemoryError
        return h * (x - 0.1).log()  # fault

    train(either.wrap(Around(middle)))
    names(either.only_finding(), "forward", "log")


def test_a_deep_audit_that_runs_out_of_memory_is_put_off(either, monkeypatch):
    usual, calls = SilentMutation.after_operation, itertools.count()

    def short_of_memory(*args):
        if not next(calls):
            raise torch.OutOfMemoryError
        usual(*args)

    def middle(h, x):
        (h := h.exp()).data.mul_(2)
        return h

    monkeypatch.setattr(SilentMutation, "after_operation", short_of_memory)
    train(either.wrap(Around(middle), deep_every=1000), steps=34)
    finding = either.only_finding()
    assert (finding.kind, finding.step) == ("silent_mutation", 32)


def test_a_script_that_runs_out_of_memory_gets_all_of_it_back(alone):
    def middle(h, x):
        kept.extend(weakref.ref(each.untyped_storage()) for each in (h, x))
        raise torch.OutOfMemoryError

    kept, model = [], alone.wrap(Around(middle), deep_every=1)
    _optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(torch.OutOfMemoryError):
        model(batch(0) * 2 + 1)
    assert [each() for each in kept] == [None, None]


def test_a_write_that_pytorch_refuses_in_the_first_forward_is_a_conflict(either):
    def middle(h, x):
        first, _ = h.unbind(1)[:2]
        first += 1  # fault

    with pytest.raises(RuntimeError, match="is a view"):
        train(either.wrap(Around(middle)))
    finding = either.only_finding()
    assert (finding.kind, finding.step, finding.cause.module) == ("version_conflict", 0, "")
    assert "# fault" in source_of(finding.cause.site)
