"""Naming the operation, module and line behind a non-finite gradient."""

import dataclasses
import itertools
import math
import random
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradaudit
from agent.findings import Around, batch, source_of, train
from gradaudit.hooks.route import ROUTE


def blames(finding, phase, op, module=None):
    assert (finding.kind, finding.step, finding.verdict) == ("nonfinite", 2, "reproduced"), finding
    assert finding.cause.phase == phase, finding
    assert op in finding.cause.op.lower(), finding
    assert (finding.cause.module if finding.cause.HasField("module") else None) == module
    assert "# fault" in source_of(finding.cause.site), finding


def sqrt_at_zero(h, x):
    return (h * x).square().sqrt()  # fault


def log_of_zero(h, x):
    return h * x.log()  # fault


def zero_over_zero(h, x):
    return h * x / x.sum(1, keepdim=True)  # fault


def acos_at_one(h, x):
    return torch.acos(1 - (h * x).sigmoid() * x.clamp(max=1))  # fault


def exp_overflow(h, x):
    return h * torch.exp(h.abs() + 1000 * (x == 0))  # fault


def masked_row(h, x):
    scores = h + torch.where(x == 0, -math.inf, 0.0)
    return scores.softmax(-1)  # fault


def unused_branch(h, x):
    rate = h.square() * x
    return torch.where(rate > 0, torch.log(rate), 0.0)  # fault


def in_place(h, x):
    h = h * x
    h[:, :2].abs_()
    h[:, :2].sqrt_()  # fault
    return h


def after_a_discarded_nan(h, x):
    padded = torch.cat([h, (x[:, :1] - 5).sqrt()], 1)
    scaled = padded / x[:, :1]  # fault
    return scaled[:, :4]


def after_dropout(h, x):
    kept = F.dropout(torch.ones(1), 0.5) + random.random() + np.random.rand()
    return (F.dropout(h, 0.1) * kept * x).square().sum(1, keepdim=True).sqrt() + h  # fault


def in_a_hook(h, x):
    h.register_hook(lambda gradient: gradient / x)  # fault
    return h


KNOWN = [
    (sqrt_at_zero, "backward", "sqrt", "infinite slope at 0"),
    (log_of_zero, "forward", "log", "log of 0"),
    (zero_over_zero, "forward", "div", "0 by 0"),
    (acos_at_one, "backward", "acos", "±1"),
    (exp_overflow, "forward", "exp", "exp overflows"),
    (masked_row, "forward", "softmax", "fully masked"),
    (unused_branch, "backward", "log", "branch that is not used"),
    (after_a_discarded_nan, "forward", "div", "division by 0"),
    (after_dropout, "backward", "sqrt", "infinite slope at 0"),
]


@pytest.mark.parametrize(("fault", "phase", "op", "hint"), KNOWN)
@pytest.mark.parametrize("where", ["model", "loss"])
def test_a_known_cause_is_named_and_explained(either, where, fault, phase, op, hint):
    if where == "model":
        train(either.wrap(Around(fault)))
    else:
        train(either.wrap(Around()), lambda out, x: fault(out, x).square().mean())
    finding = either.only_finding()
    blames(finding, phase, op, "" if where == "model" else None)
    assert hint in finding.summary
    assert finding.evidence.why
    assert finding.evidence.fix
    assert list(finding.evidence.samples) == [3]
    assert finding.evidence.path[-1] in finding.evidence.parameters
    assert (finding.count, finding.evidence.weights_poisoned) == (2, True)
    assert finding.evidence.last_clean_step == 1


def test_an_op_whose_output_reaches_the_loss_is_blamed_before_its_derivative(solo):
    train(solo.wrap(Around()), lambda out, x: zero_over_zero(out, x).mean())
    blames(solo.only_finding(), "forward", "div")


def test_a_nan_that_the_script_spells_out(solo):
    def middle(h, x):
        return h * torch.where(x == 0, torch.tensor(math.nan), x)  # fault

    train(solo.wrap(Around(middle), deep_every=1))
    blames(solo.only_finding(), "forward", "tensor", "")


def test_a_hint_follows_the_operands_and_not_the_name(solo):
    def negative(h, x):
        return h * (x - 0.25).sqrt()  # fault

    train(solo.wrap(Around(negative)))
    assert solo.only_finding().summary == "sqrt of a negative number"


@pytest.mark.parametrize(
    ("fault", "op", "module"), [(in_place, "sqrt", ""), (in_a_hook, "div", None)]
)
def test_a_write_to_a_view_and_a_hook_are_named(solo, fault, op, module):
    train(solo.wrap(Around(fault)))
    blames(solo.only_finding(), "backward", op, module)


class Faulty(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.fault = fault

    def forward(self, h, x):
        return self.fault(F.dropout(self.norm(h)) + 9, x).tanh() * h


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, h, x):
        return checkpoint(self.inner, h, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(("fault", "phase", "op", "_hint"), KNOWN[:3:2])
def test_inside_a_checkpoint(either, reentrant, fault, phase, op, _hint):
    train(either.wrap(Around(Checkpointed(Faulty(fault), reentrant))))
    blames(either.only_finding(), phase, op, "middle.inner")


@pytest.mark.parametrize("reentrant", [True, False])
def test_inside_a_checkpoint_of_the_loss(either, reentrant):
    def loss(out, x):
        return checkpoint(sqrt_at_zero, out, x, use_reentrant=reentrant).sum()

    train(either.wrap(Around()), loss)
    blames(either.only_finding(), "backward", "sqrt")


class NumpyRoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(ctx, gradient):
        with np.errstate(all="ignore"):
            return torch.from_numpy(
                gradient.numpy() / np.sqrt(ctx.saved_tensors[0].detach().numpy())
            )


@pytest.mark.parametrize("where", ["model", "loss"])
def test_a_custom_function_that_computes_outside_torch(either, where):
    def fault(h, x):
        return NumpyRoot.apply((h * x).square())  # fault

    if where == "model":
        train(either.wrap(Around(fault)))
    else:
        train(either.wrap(Around()), lambda out, x: fault(out, x).sum())
    blames(either.only_finding(), "backward", "numpyroot", "" if where == "model" else None)


@dataclasses.dataclass(frozen=True)
class Sample:
    features: dict


class Nested(Around):
    def forward(self, sample):
        return {"out": (Sample({"y": super().forward(sample.features.pop("x"))}),)}


def test_a_bad_input_is_named_through_nested_containers(either):
    def samples(step):
        x = batch(step)
        return Sample({"x": x.masked_fill(x == 0, math.nan)})

    train(either.wrap(Nested()), lambda out, _: out["out"][0].features["y"].sum(), batches=samples)
    finding = either.only_finding()
    assert (finding.cause.phase, finding.cause.HasField("op")) == ("input", False)
    assert finding.evidence.argument == "sample.features['x'] of the model"
    assert list(finding.evidence.samples) == [3]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_bad_label_is_an_input(either, value):
    model = either.wrap(Around())
    for step in range(3):
        labels = batch(step).masked_fill(batch(step) == 0, value)
        F.mse_loss(model(batch(9)), labels).backward()
    finding = either.only_finding()
    assert (finding.step, finding.cause.phase) == (2, "input")
    assert finding.evidence.argument == "target of mse_loss"


def test_a_mask_in_the_input_is_not_blamed(solo):
    class Attending(Around):
        def forward(self, mask):
            scores = self.first(torch.ones(6, 4)) + mask
            return self.last(scores.softmax(-1))  # fault

    def masks(step):
        return torch.zeros(6, 4).masked_fill((batch(step) == 0) | torch.eye(6, 4).bool(), -math.inf)

    train(solo.wrap(Attending()), batches=masks)
    blames(solo.only_finding(), "forward", "softmax", "")


def test_an_early_micro_batch_whose_tensor_the_loop_reuses(solo):
    model = solo.wrap(Around(zero_over_zero))
    staging = torch.empty(6, 4)
    for step in range(3):
        with model.no_sync():
            for micro in range(2):
                staging.numpy()[:] = batch(step, zero_at=2 if micro == 1 else -1).numpy()
                model(staging).sum().backward()
        staging.copy_(batch(7))
        model(staging).sum().backward()
    finding = solo.only_finding()
    blames(finding, "forward", "div", "")
    assert finding.evidence.micro_batch == 1


def test_under_autocast(solo):
    model = solo.wrap(Around(sqrt_at_zero))
    for step in range(3):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(batch(step)).sum()
        loss.backward()
    finding = solo.only_finding()
    blames(finding, "backward", "sqrt", "")


def test_through_another_model(either):
    generator, critic = either.wrap(Around(sqrt_at_zero)), either.wrap(Around())
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (generator, critic)]
    for step in range(5):
        fake = generator(batch(step))
        for optimizer, sample in zip(reversed(optimizers), (fake.detach(), fake), strict=True):
            optimizer.zero_grad()
            critic(sample).square().mean().backward()
            optimizer.step()
    blames(either.only_finding(), "backward", "sqrt", "")


def test_a_penalty_on_the_parameters_and_a_loss_module(either):
    net, criterion = Around(), nn.Sequential(nn.Linear(4, 4), nn.Dropout())

    def loss(out, x):
        penalty = (net.last.weight * x[3]).square().sum().sqrt()  # fault
        return criterion(out).sum() + penalty

    train(either.wrap(net), loss)
    blames(either.only_finding(), "backward", "sqrt")


@pytest.mark.parametrize(
    "is_bad",
    [
        lambda loss: torch.isnan(loss),
        lambda loss: not math.isfinite(loss.item()),
        lambda loss: not loss.detach().isfinite().all(),
        lambda loss: loss != loss,
    ],
)
def test_a_loss_that_the_script_skips(either, is_bad):
    model = either.wrap(Around(zero_over_zero))
    for step in range(5):
        loss = model(batch(step)).sum()
        if not is_bad(loss):
            loss.backward()
    finding = either.only_finding()
    blames(finding, "forward", "div", "")
    assert finding.evidence.HasField("weights_poisoned")
    assert not finding.evidence.weights_poisoned


def test_a_forward_that_raises_on_nan(either):
    def sample(h, x):
        logits = zero_over_zero(h, x)
        return torch.distributions.Categorical(logits=logits, validate_args=True).logits

    with pytest.raises(ValueError, match="invalid values"):
        train(either.wrap(Around(sample)))
    blames(either.only_finding(), "forward", "div", "")


def test_a_logged_nan_that_reaches_no_gradient_is_no_finding(either):
    def loss(out, x):
        assert math.isnan((out.sum() * 0 / 0).item())
        return out.sum()

    train(either.wrap(Around()), loss)
    assert either.findings() == []
    assert not list(either.folder.glob("capsules/*"))


def test_a_replay_starts_from_the_models_own_counters(either):
    class Scheduled(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, h, x):
            self.calls += 1
            return h / (self.calls - 3)  # fault

    net = Around(Scheduled())
    train(either.wrap(net))
    blames(either.only_finding(), "forward", "div", "middle")
    assert net.middle.calls == 4


@pytest.mark.parametrize(("fault", "phase", "op", "_hint"), KNOWN[:3:2])
def test_an_auxiliary_loss_that_leaves_by_an_attribute(either, fault, phase, op, _hint):
    def middle(h, x):
        net.auxiliary = fault(h, x).mean()
        return h

    net = Around(middle)
    train(either.wrap(net), lambda out, x: out.sum() + net.auxiliary)
    blames(either.only_finding(), phase, op, "")


def test_features_that_a_hook_captured(solo):
    net, features = Around(), []
    net.first.register_forward_hook(lambda module, inputs, output: features.append(output))
    train(solo.wrap(net), lambda out, x: out.sum() + sqrt_at_zero(features.pop(), x).sum())
    blames(solo.only_finding(), "backward", "sqrt")
    assert features == []


def test_a_layer_that_runs_before_the_model(either):
    model, stem = either.wrap(Around()), nn.Linear(4, 4)
    train(model, batches=lambda step: zero_over_zero(stem(batch(step)), batch(step)))
    blames(either.only_finding(), "forward", "div")


def test_a_generator_whose_noise_is_drawn_after_the_critics_call(either):
    generator, critic = either.wrap(Around()), either.wrap(Around())
    for step in range(3):
        real = critic(batch(0)).mean()
        fake = generator(torch.randn(6, 4))
        (real - critic(fake.detach()).mean()).backward()
        (critic(fake).mean() + sqrt_at_zero(fake, batch(step)).mean()).backward()
    blames(either.only_finding(), "backward", "sqrt")


def test_a_model_that_a_poisoned_one_feeds_is_no_second_fault(solo):
    both = nn.Sequential(solo.wrap(Around(sqrt_at_zero)), solo.wrap(Around()))
    train(both, steps=6)
    blames(solo.only_finding(), "backward", "sqrt", "")


def test_a_micro_batch_that_was_zeroed_is_not_blamed(solo):
    model = solo.wrap(Around())
    train(model, steps=2)
    with model.no_sync():
        sqrt_at_zero(model(batch(2)), batch(2)).sum().backward()
    model.zero_grad()
    log_of_zero(model(batch(2)), batch(2)).sum().backward()
    blames(solo.only_finding(), "forward", "log")


def test_a_logged_nan_between_two_forwards_or_in_evaluation_is_no_finding(solo):
    model = solo.wrap(Around())
    for step in range(3):
        first = model.train()(batch(step))
        assert math.isnan(first[:0].mean().item())
        (first + model(batch(step))).sum().backward()
        assert math.isinf((model.eval()(batch(step)).abs().sum() + 999).exp().item())
    assert solo.findings() == []


def test_a_term_computed_before_the_first_forward_does_not_count_against_the_host(solo):
    model = solo.wrap(net := Around())
    penalty = (net.last.weight * 0).square().sum().sqrt()
    (model(batch(0)).sum() + penalty).backward()
    finding = solo.only_finding()
    assert (finding.verdict, finding.cause.HasField("op")) == ("inconclusive", False)


def test_a_fault_of_the_compiler_is_compiled_only(solo):
    def miscompile(graph, _inputs):
        return lambda *inputs: [each * math.nan for each in graph(*inputs)]

    torch.compiler.reset()
    train(solo.wrap(torch.compile(Around(), backend=miscompile)), steps=1)
    assert solo.only_finding().verdict == "compiled_only"


def raising():
    raise KeyError("replayed")


def sleeping():
    time.sleep(3600)


def talking():
    dist.isend(torch.zeros(1), 0)


@pytest.mark.parametrize(
    ("obstacle", "reason"), [(raising, "KeyError"), (sleeping, "ran out"), (talking, "collective")]
)
def test_a_replay_that_fails_still_gives_step_and_parameters(solo, obstacle, reason):
    calls = itertools.count(1)

    def middle(h, x):
        if next(calls) and ROUTE.receiver.replaying:
            obstacle()
        return sqrt_at_zero(h, x)

    train(solo.wrap(Around(middle), diagnose_seconds=1), steps=5)
    finding = solo.only_finding()
    assert (finding.step, finding.verdict, finding.diagnosing) == (2, "inconclusive", False)
    assert list(finding.evidence.parameters) == ["first.weight", "first.bias"]
    assert reason in finding.evidence.notes[0]
    assert not finding.cause.ListFields()
    assert next(calls) == 6


def test_a_slice_of_a_weight_that_is_written_while_the_loss_is_computed(either):
    net = Around(sqrt_at_zero)

    def loss(out, x):
        with torch.no_grad():
            padding = net.first.bias[:1]
            padding.zero_()
            padding.norm()
        return out.square().mean()

    train(either.wrap(net), loss)
    assert (either.only_finding().step, either.only_finding().cause.op) == (2, "SqrtBackward0")


def test_weights_that_were_loaded_bad(either):
    net = Around()
    net.last.weight.data[1, 1] = math.nan
    train(either.wrap(net))
    finding = either.only_finding()
    assert (finding.step, finding.cause.phase, finding.cause.tensor) == (
        0,
        "weights",
        "last.weight",
    )


def test_a_buffer_that_was_loaded_bad(solo):
    class Shift(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.tensor([0, 1, math.nan, 3]))

        def forward(self, h, x):
            return h - self.mean

    train(solo.wrap(Around(Shift())))
    cause = solo.only_finding().cause
    assert (cause.phase, cause.tensor) == ("weights", "middle.mean")


def test_a_buffer_that_an_earlier_step_poisoned_is_not_blamed_on_the_checkpoint(solo):
    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(4))

        def forward(self, h, x):
            out = h - self.centre
            self.centre = x.log().mean(0) * 0
            return out

    train(solo.wrap(Around(Centre())))
    cause = solo.only_finding().cause
    assert (cause.HasField("phase"), cause.tensor) == (False, "middle.centre")


def test_a_parameter_with_deliberate_negative_infinity_is_healthy(either):
    class Transitions(nn.Module):
        def __init__(self):
            super().__init__()
            self.scores = nn.Parameter(torch.tensor([0.1, -math.inf, 0.2, 0.3]))

        def forward(self, h, x):
            return (h + self.scores).softmax(-1)

    train(either.wrap(Around(Transitions())))
    assert either.findings() == []


@pytest.mark.parametrize("steps", [1, 3])
def test_bad_optimizer_state_is_named_by_its_key_and_steps_go_on_after_a_resume(solo, steps):
    net = Around()
    optimizer = train(net, steps=7, optimizer=torch.optim.Adam(net.parameters()))
    optimizer.state[net.last.bias]["exp_avg_sq"][0] = math.nan
    train(solo.wrap(net), steps=steps, optimizer=optimizer)
    finding = solo.only_finding()
    assert (finding.step, finding.global_step, finding.cause.phase) == (0, 7, "optimizer")
    assert (finding.cause.tensor, finding.evidence.optimizer_state) == ("last.bias", "exp_avg_sq")


def test_a_weight_that_the_script_wrote_is_not_blamed_on_the_optimizer(solo):
    model = solo.wrap(net := Around())
    optimizer = train(model, steps=2)
    net.first.bias.data[0] = math.nan
    train(model, steps=2, optimizer=optimizer)
    finding = solo.only_finding()
    assert (finding.cause.HasField("phase"), finding.cause.tensor) == (False, "first.bias")


@pytest.mark.parametrize("every_step", [True, False])
def test_set_step_gives_the_users_number(either, every_step):
    def batches(step):
        if every_step or step == 0:
            gradaudit.set_step(40_000 + step)
        return batch(step)

    train(either.wrap(Around(sqrt_at_zero)), batches=batches)
    assert either.only_finding().global_step == 40_002


def test_the_global_step_is_unknown_where_nothing_counts_it(solo):
    train(solo.wrap(Around(sqrt_at_zero)))
    assert not solo.only_finding().HasField("global_step")
