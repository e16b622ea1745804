"""Loss scaling, `skip` and `stop`, and that a diagnosis leaves no trace."""

import contextlib
import copy
import math
import random

import numpy as np
import pytest
import torch
from torch import nn

import gradaudit
from agent.findings import Around, batch, train

OUTSIDE = torch.zeros(1)
GENERATOR = torch.Generator()


class Stateful(nn.Module):
    """It changes everything that a forward can change."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.recurrent = nn.GRU(4, 4)
        self.calls = 0
        self.seen = []
        self.generators = (np.random.default_rng(0), random.Random(0))

    def forward(self, h, x):
        self.calls += 1
        self.seen.append(float(h.detach().sum()))
        OUTSIDE.add_(1)
        print("forward")
        noise = random.random() + np.random.rand() + torch.rand(1, generator=GENERATOR)
        h = nn.functional.dropout(h) + noise + sum(each.random() for each in self.generators)
        return self.recurrent(self.norm(h * x / x.sum(1, keepdim=True)))[0]


def run_stateful(wrap, skip_by_hand, capsys):
    for seed in (torch.manual_seed, random.seed, np.random.seed, GENERATOR.manual_seed):
        seed(0)
    OUTSIDE.zero_()
    model = wrap(net := Around(Stateful()))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(6):
        buffers = copy.deepcopy(list(net.buffers()))
        optimizer.zero_grad()
        model(batch(step)).square().mean().backward()
        if skip_by_hand and step == 2:
            for buffer, before in zip(net.buffers(), buffers, strict=True):
                buffer.copy_(before)
        else:
            optimizer.step()
    tensors = (net.state_dict(), optimizer.state_dict()["state"], torch.rand(1), OUTSIDE.clone())
    plain = (net.middle.calls, len(net.middle.seen), random.random(), np.random.rand())
    return tensors, (*plain, GENERATOR.get_state().tolist(), capsys.readouterr().out)


@pytest.mark.parametrize("action", ["report", "skip"])
def test_a_diagnosed_run_equals_one_that_does_the_same_by_hand(either, action, capsys):
    by_hand = run_stateful(either.unaudited, action == "skip", capsys)
    audited = run_stateful(
        lambda net: either.wrap(net, on_nonfinite=action, deep_every=1), False, capsys
    )
    torch.testing.assert_close(audited[0], by_hand[0], rtol=0, atol=0, equal_nan=True)
    assert audited[1] == by_hand[1]
    finding = either.only_finding()
    assert (finding.cause.op, finding.evidence.weights_poisoned) == ("div", action == "report")


def divide(h, x):
    return h * x / x.sum(1, keepdim=True)


def test_skip_drops_the_later_micro_batches_of_the_step_too(either):
    model = either.wrap(net := Around(divide), on_nonfinite="skip")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    before = net.last.weight.clone()
    for step in (2, 0):
        model(batch(step)).sum().backward()
    optimizer.step()
    assert torch.equal(net.last.weight, before)
    train(model, steps=1, optimizer=optimizer)
    assert not torch.equal(net.last.weight, before)


def test_skip_spares_the_other_parameters_of_the_step(solo):
    first, second = (
        solo.wrap(Around(lambda h, x: (h * x).abs().sqrt()), on_nonfinite="skip"),
        Around(),
    )
    everything = nn.Sequential(nn.PReLU(), first, solo.wrap(second, on_nonfinite="skip"))
    optimizer = train(everything, steps=2)
    before = copy.deepcopy(everything.state_dict())
    train(everything, steps=1, batches=lambda _: batch(2), optimizer=optimizer)
    torch.testing.assert_close(everything.state_dict(), before, rtol=0, atol=0)


def test_skip_stops_after_too_many_in_a_row(either):
    seen = []

    def batches(step):
        seen.append(step)
        return batch(2 if step >= 1 else 0)

    with pytest.raises(gradaudit.TrainingStopped, match="after 5 skipped steps") as stopped:
        train(
            either.wrap(Around(divide), on_nonfinite="skip", max_skips=5), steps=99, batches=batches
        )
    assert (stopped.value.code, seen[-1]) == (86, 6)
    assert sum(finding.count for finding in either.findings()) == 6


def test_stop_leaves_the_weights_clean(solo):
    model = solo.wrap(net := Around(Stateful()), on_nonfinite="stop")
    with pytest.raises(gradaudit.TrainingStopped):
        train(model)
    assert all(each.isfinite().all() for each in net.state_dict().values())
    evidence = solo.only_finding().evidence
    assert (evidence.action, evidence.weights_poisoned) == ("stop", False)


def test_skip_stops_when_the_weights_are_bad(solo):
    net = Around()
    net.first.bias.data[0] = math.nan
    with pytest.raises(gradaudit.TrainingStopped, match="weights"):
        train(solo.wrap(net, on_nonfinite="skip"))


def train_scaled(model, steps, batches, init_scale):
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=init_scale)
    for step in range(steps):
        with torch.autocast("cpu", torch.float16):
            loss = model(batches(step)).float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


@pytest.mark.parametrize("action", ["report", "skip", "stop"])
def test_routine_overflow_is_one_info_finding_with_a_count(solo, action):
    scale = train_scaled(solo.wrap(Around(), on_nonfinite=action), 20, lambda _: batch(0), 2.0**28)
    (finding,) = solo.findings()
    assert (finding.kind, finding.severity) == ("scaler_overflow", "info")
    assert finding.count == 28 - math.log2(scale) > 5


@pytest.mark.parametrize("action", ["report", "skip", "stop"])
def test_a_real_fault_among_the_overflows_is_an_error(either, action):
    model = either.wrap(Around(lambda h, x: (h * x).abs().sqrt()), on_nonfinite=action)
    stops = (
        pytest.raises(gradaudit.TrainingStopped) if action == "stop" else contextlib.nullcontext()
    )
    with stops:
        train_scaled(model, 20, lambda step: batch(step, zero_at=16), 2.0**28)
    finding = either.only_finding()
    assert (finding.step, finding.count, finding.cause.op) == (16, 1, "SqrtBackward0")


def test_an_infinite_derivative_is_named_while_the_scale_still_settles(either):
    net = Around(lambda h, x: h + (h - h.detach() + x.abs()).sqrt())
    train_scaled(either.wrap(net), 3, lambda step: batch(step, zero_at=0), 2.0**5)
    finding = either.only_finding()
    assert (finding.kind, finding.step, finding.cause.op) == ("nonfinite", 0, "SqrtBackward0")


def test_a_fault_from_the_first_step_on_is_named_once_the_scale_has_fallen(either):
    train_scaled(
        either.wrap(Around(lambda h, x: (h * x).abs().sqrt())), 20, lambda _: batch(2), 2**16
    )
    assert {each.cause.op for each in either.findings() if each.count} == {"SqrtBackward0", ""}


def test_a_gradient_penalty_that_overflows_with_the_scale_is_routine(solo):
    model, scaler = solo.wrap(Around(), on_nonfinite="stop"), torch.amp.GradScaler("cpu", 2.0**24)
    x = batch(0).requires_grad_()
    with torch.autocast("cpu", torch.float16):
        score = model(x).float().sum()
    (slopes,) = torch.autograd.grad(scaler.scale(score), x, create_graph=True)
    scaler.scale(score + (slopes / scaler.get_scale()).square().sum()).backward()
    assert [finding.kind for finding in solo.findings()] == ["scaler_overflow"]


def test_a_scale_that_collapses_is_an_error(either):
    class Scaled(torch.autograd.Function):
        """Overflows in training at any scale, and never in a replay."""

        @staticmethod
        def forward(ctx, h):
            return h.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient if torch._C._len_torch_dispatch_stack() else gradient * math.inf

    train_scaled(either.wrap(Around(lambda h, x: Scaled.apply(h))), 30, batch, 2.0**8)
    findings = [each for each in either.findings() if each.severity == "error"]
    assert findings[0].step == 9
    assert "collapsed" in findings[0].summary


def test_attaching_a_second_model_keeps_the_policy(solo):
    model = solo.wrap(Around(lambda h, x: h * x / x), on_nonfinite="stop")
    solo.wrap(Around())
    with pytest.raises(gradaudit.TrainingStopped):
        train(model)


def test_skip_leaves_the_gradients_of_an_unrelated_model_alone(alone):
    model, other = alone.wrap(Around(divide), on_nonfinite="skip"), Around()
    _optimizer = torch.optim.SGD(other.parameters(), lr=0.01)
    other(batch(0)).sum().backward()
    before = other.first.weight.grad.clone()
    train(model)
    assert torch.equal(other.first.weight.grad, before)
    assert alone.only_finding().evidence.action == "skip"


def test_skip_restores_a_buffer_that_the_forward_has_registered(either):
    class Lazy(torch.nn.Module):
        def forward(self, h, x):
            if not hasattr(self, "level"):
                self.register_buffer("level", torch.zeros(()))
            h = divide(h, x)
            self.level += h.detach().mean() / 100
            return h + self.level.clone()

    train(either.wrap(net := Around(Lazy()), on_nonfinite="skip"), steps=6)
    assert (either.only_finding().count, net.middle.level.isfinite().item()) == (1, True)
