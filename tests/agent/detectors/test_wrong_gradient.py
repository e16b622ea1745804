"""Gradients that are finite and wrong are named, and those that are odd on purpose are not."""

import json

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import nop
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from agent.findings import Around, batch, source_of, train

CHECK = {"check": True, "deep_every": 1}


def healthy(step):
    return batch(step, zero_at=None)


def function(name, forward, backward):
    """A custom Function whose `backward` takes the input and the upstream gradient."""

    def forward_and_save(ctx, x):
        ctx.save_for_backward(x)
        return forward(x)

    members = {
        "forward": staticmethod(forward_and_save),
        "backward": staticmethod(lambda ctx, g: backward(*ctx.saved_tensors, g)),
        "__module__": __name__,
    }
    return type(name, (torch.autograd.Function,), members)


def alarms(audit):
    return [each for each in audit.findings() if each.severity != "info"]


def test_a_wrong_derivative_has_its_line_its_size_and_the_layers_that_it_reaches(either):
    cube = function("Cube", lambda x: x**3, lambda x, g: 2 * x**2 * g)
    train(either.wrap(Around(lambda h, x: cube.apply(h)), **CHECK), batches=healthy)
    finding = either.only_finding()
    assert (finding.kind, finding.severity, finding.cause.op) == ("wrong_gradient", "error", "Cube")
    assert "cube.apply(h)" in source_of(finding.cause.site)
    assert finding.evidence.relative_error == pytest.approx(1 / 3, rel=0.01)
    assert list(finding.evidence.parameters) == ["first.weight", "first.bias"]


def test_an_ordinary_run_calls_no_function_again(alone):
    calls = []
    cube = function("Cube", lambda x: calls.append(1) or x**3, lambda x, g: 2 * x**2 * g)
    train(alone.wrap(Around(lambda h, x: cube.apply(h)), deep_every=1), batches=healthy)
    assert (len(calls), alone.findings()) == (4, [])


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        (torch.tanh, lambda x, g: g * (1 - x.tanh() ** 2)),
        (torch.relu, lambda x, g: g * (x > 0)),
        (lambda x: (4 * x).round() / 4, lambda x, g: g),
        (torch.sign, lambda x, g: g * (x.abs() < 1)),
        (lambda x: x.view_as(x), lambda x, g: -0.3 * g),
        (lambda x: x.clamp(-0.2, 0.2), lambda x, g: g),
        (lambda x: F.dropout(x, 0.5) * 0 + x * 2, lambda x, g: 2 * g),
    ],
    ids=["right", "kink", "rounding", "sign", "reversal", "clamp", "random"],
)
def test_right_and_deliberate_backwards_raise_no_alarm_and_change_no_bit(alone, forward, backward):
    def run(wrap):
        torch.manual_seed(0)
        middle = function("Middle", forward, backward)
        net = Around(lambda h, x: middle.apply(h))
        train(wrap(net), batches=healthy)
        return [*net.parameters(), torch.get_rng_state()]

    checked = run(lambda net: alone.wrap(net, **CHECK))
    assert alarms(alone) == []
    assert all(map(torch.equal, checked, run(alone.unaudited)))


def test_a_factor_that_all_parameters_share_is_only_mentioned(alone):
    total = function("Total", torch.sum, lambda x, g: g.expand_as(x) / 4)
    train(alone.wrap(Around(), **CHECK), lambda out, x: total.apply(out), batches=healthy)
    assert [(each.kind, each.severity) for each in alone.findings()] == [("wrong_gradient", "info")]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("preserve", [False, True])
def test_a_checkpoint_that_draws_other_numbers_the_second_time(alone, reentrant, preserve):
    def middle(hidden, x):
        block = lambda each: F.dropout(each, 0.5).tanh()  # noqa: E731
        return checkpoint(block, hidden, use_reentrant=reentrant, preserve_rng_state=preserve)

    train(alone.wrap(Around(middle), deep_every=1), batches=healthy)
    found = [(each.kind, "checkpoint(" in source_of(each.cause.site)) for each in alarms(alone)]
    assert found == [("wrong_gradient", True)] * (not preserve)


def test_layers_behind_a_reentrant_checkpoint_that_get_no_gradient(alone):
    net = Around(lambda h, x: checkpoint(net.adapter, h, use_reentrant=True))
    net.adapter = nn.Linear(4, 4)
    net.first.requires_grad_(False)
    with pytest.warns(UserWarning, match="None of the inputs"):
        train(alone.wrap(net, deep_every=1), batches=healthy, steps=12)
    finding = alone.only_finding()
    assert "checkpoint(net.adapter" in source_of(finding.cause.site)
    assert list(finding.evidence.parameters) == ["adapter.weight", "adapter.bias"]


@pytest.mark.parametrize(
    ("counts", "summed", "alarmed"),
    [((2, 60), False, True), ((2, 60), True, False), ((56, 60), False, False)],
)
def test_means_over_micro_batches_of_unequal_length(alone, counts, summed, alarmed):
    model = alone.wrap(nn.Linear(8, 5), deep_every=1000)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(8):
        for count in counts:
            labels = torch.randint(5, (60,)).masked_fill(torch.arange(60) >= count, -100)
            reduction, divisor = ("sum", sum(counts)) if summed else ("mean", 2)
            loss = F.cross_entropy(model(torch.randn(60, 8)), labels, reduction=reduction)
            (loss / divisor).backward()
        optimizer.step()
        optimizer.zero_grad()
    found = [(x.kind, "F.cross_entropy" in source_of(x.cause.site)) for x in alarms(alone)]
    assert found == [("wrong_gradient", True)] * alarmed


def test_two_tasks_with_batches_of_unequal_size_may_weigh_the_same(alone):
    model = alone.wrap(nn.Linear(8, 5), deep_every=1000)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(8):
        F.cross_entropy(model(torch.randn(2, 8)), torch.randint(5, (2,))).backward()
        F.cross_entropy(out := model(torch.randn(60, 8)), out.argmax(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert alone.findings() == []


def test_micro_batches_that_are_cleared_before_the_update(either):
    model = either.wrap(Around(), deep_every=1000)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(24):
        optimizer.zero_grad()  # fault
        model(healthy(step)).square().mean().backward()
        if step % 4 == 3:
            optimizer.step()
    finding = either.only_finding()
    assert (finding.kind, finding.evidence.relative_error) == ("wrong_gradient", 0.75)
    assert "# fault" in source_of(finding.cause.site)


@pytest.mark.parametrize("unscaled", [False, True])
def test_clipping_before_the_scale_is_taken_out(either, unscaled):
    net = Around()
    net.first.weight.requires_grad_(False)  # As under LoRA.
    model, scaler = either.wrap(net), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(4):
        optimizer.zero_grad()
        scaler.scale(model(healthy(step)).square().mean()).backward()
        if unscaled:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    found = [(x.severity, "clip_grad_norm_" in source_of(x.cause.site)) for x in alarms(either)]
    assert found == [("error", True)] * (not unscaled)


def to_unit_norm(gradients):
    norm = nn.utils.get_total_norm(gradients)
    for each in gradients:
        each.div_(norm.clamp(min=1))  # fault


def with_a_given_norm(gradients):
    holders = [torch.empty_like(each) for each in gradients]
    for holder, each in zip(holders, gradients, strict=True):
        holder.grad = each
    nn.utils.clip_grads_with_norm_(holders, 1.0, nn.utils.get_total_norm(gradients))  # fault


def clamped(gradients):
    for each in gradients:
        each.data.clamp_(-1, 1)  # fault


def averaged(gradients):
    for each in gradients:
        each.div_(1e5)


@pytest.mark.parametrize("unscaled", [False, True])
@pytest.mark.parametrize("change", [to_unit_norm, with_a_given_norm, clamped, averaged])
def test_clipping_by_hand_before_the_scale_is_taken_out(either, change, unscaled):
    model, scaler = either.wrap(Around()), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(8):
        optimizer.zero_grad()
        scaler.scale((20 + step) * model(healthy(step)).square().mean()).backward()
        if unscaled:
            scaler.unscale_(optimizer)
        change([each.grad for each in model.parameters()])
        scaler.step(optimizer)
        scaler.update()
    found = [(x.kind, "# fault" in source_of(x.cause.site)) for x in alarms(either)]
    assert found == [("wrong_gradient", True)] * (change is not averaged and not unscaled)


@pytest.mark.parametrize(("weight", "alarmed"), [(2e-7, True), (1.0, False)])
def test_a_float16_gradient_that_underflows(alone, weight, alarmed):
    model = alone.wrap(Around(), deep_every=1)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(2):
        with torch.autocast("cpu", torch.float16):
            out = model(healthy(step))
        optimizer.zero_grad()
        (weight * out.float().square().mean()).backward()
        optimizer.step()
    assert ["underflows" in each.summary for each in alarms(alone)] == [True] * alarmed


@pytest.mark.parametrize("cached", [False, True])
def test_an_autocast_region_that_spans_updates(alone, cached):
    model = alone.wrap(Around(), deep_every=1)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=cached):
        train(model, batches=healthy)
    assert ["before this update" in each.summary for each in alarms(alone)] == [True] * cached


@pytest.mark.parametrize("tied_again", [False, True])
@pytest.mark.parametrize("how", ["to_empty", "load", "replace"])
def test_a_tie_that_is_broken_before_training(alone, how, tied_again):
    state = Around().state_dict()
    with torch.device("meta" if how == "to_empty" else "cpu"):
        net = Around()
    net.last.weight = net.first.weight
    if how == "to_empty":
        net.to_empty(device="cpu").load_state_dict(state)  # to_empty
    elif how == "load":
        net.load_state_dict(state, assign=True)  # load
    else:
        net.first = nn.Linear(4, 4)  # replace
    if tied_again:
        net.last.weight = net.first.weight
    train(alone.wrap(net), batches=healthy)
    found = [(x.kind, source_of(x.cause.site).split("# ")[-1].strip()) for x in alone.findings()]
    assert found == [("untied_parameter", how)] * (not tied_again)


def test_the_kind_can_be_ignored(alone):
    cube = function("Cube", lambda x: x**3, lambda x, g: 2 * x**2 * g)
    net = Around(lambda h, x: cube.apply(h))
    train(alone.wrap(net, ignore="wrong_gradient", **CHECK), batches=healthy)
    assert alone.findings() == []


def test_losses_that_are_split_over_ranks(torchrun, tmp_path):
    torchrun("split_losses.py", plain=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert {name: alarms for name, alarms in results.items() if alarms} == {
        "own_loss_of_a_gather": [["wrong_gradient", "gather"]],
        "own_loss_of_a_sum": [["wrong_gradient", "sum"]],
        "token_means": [["wrong_gradient", "mean"]],
        "one_loss_and_a_local_term": [["wrong_gradient", "gather"]],
        "head_after_a_gather": [["wrong_gradient", "gather"]],
        "masked_means": [["wrong_gradient", "mean"]],
        "clip_by_shard": [["wrong_gradient", "clip"]],
        "clip_by_hand": [["wrong_gradient", "clip"]],
    }


@pytest.mark.parametrize("slope", [1.0, 0.5])
def test_compiled_code_whose_backward_is_not_that_of_eager_mode(alone, slope):
    def backward_compiler(graph, _inputs):
        def run(inputs):
            first, *rest = graph(*inputs)
            return [first * slope, *rest]

        run._boxed_call = True
        return run

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=nop, bw_compiler=backward_compiler)
    model = torch.compile(alone.wrap(Around(), **CHECK), backend=backend)
    train(model, batches=healthy)
    assert ["compiled gradient" in each.summary for each in alarms(alone)] == [True] * (slope != 1)


@pytest.mark.parametrize("factor", [3, 2])
def test_an_operator_with_a_registered_backward(alone, factor):
    @torch.library.custom_op(f"checked::cube{factor}", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    cube.register_autograd(
        lambda ctx, g: factor * ctx.saved_tensors[0] ** 2 * g,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    train(alone.wrap(Around(lambda h, x: cube(h)), **CHECK), batches=healthy)
    assert [each.cause.op for each in alarms(alone)] == ["checked::cube2"] * (factor == 2)
