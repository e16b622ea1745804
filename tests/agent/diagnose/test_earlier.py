"""A NaN that is born outside the model: before its call, after backward, or in an optimizer."""

import copy
import math
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import gradaudit
from agent.findings import Around, batch, source_of, train
from gradaudit.model.audited import AuditedModel
from gradaudit.record import log
from gradaudit.startup.attachment import ATTACHMENT


def blames(finding, phase, op, step=2, module=None):
    cause = finding.cause
    assert (finding.step, finding.verdict, cause.phase) == (step, "reproduced", phase), finding
    assert op in cause.op, finding
    assert "# fault" in source_of(cause.site), finding
    assert (cause.module if cause.HasField("module") else None) == module


def normalised(x):
    return x / x.norm(dim=1, keepdim=True)  # fault


def in_place(x):
    x = x.clone()
    x /= x.sum(1, keepdim=True)  # fault
    return x.mul_(2).add_(1)


def into_a_buffer(x):
    buffer = torch.zeros(3, 6, 4)
    for tick in range(3):
        buffer[tick] = normalised(x) if tick == 1 else x
    return buffer.view(18, 4)[torch.randperm(18)]


def beside_a_discarded_nan(x):
    (x - 9).sqrt().nan_to_num()
    return torch.cat([normalised(x), x]).tanh()


def by_a_large_temporary(x):
    return (normalised(x).repeat(200_000, 1) * 2)[:6].clone()


def an_infinite_weight(x):
    weight = 1 / x[3].sum()  # fault
    return x * weight


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4, bias=False).requires_grad_(False)

    def forward(self, x):
        return normalised(self.layer(x))


def by_a_frozen_encoder(x, encoder=Frozen()):  # noqa: B008
    return encoder(x) + 1


PREPARATIONS = [
    (normalised, "div"),
    (in_place, "div"),
    (into_a_buffer, "div"),
    (beside_a_discarded_nan, "div"),
    (by_a_large_temporary, "div"),
    (an_infinite_weight, "reciprocal"),
    (by_a_frozen_encoder, "div"),
]


@pytest.mark.parametrize(("prepare", "op"), PREPARATIONS)
def test_before_the_model(either, prepare, op):
    train(either.wrap(Around()), batches=lambda step: prepare(batch(step)))
    blames(either.only_finding(), "forward", op)


def test_a_loss_weight_that_looks_like_a_mask(either):
    optimizer = torch.optim.SGD((model := either.wrap(Around())).parameters(), lr=0.01)
    for step in range(4):
        weight = torch.ones(()) / batch(step)[3].sum()  # fault
        loss = (model(batch(9)).relu() * weight).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    blames(either.only_finding(), "forward", "div")


@pytest.mark.parametrize("kept_in", ["variable", "buffer"])
def test_a_statistic_of_the_step_before_has_that_step(either, kept_in):
    net = Around(lambda h, x: h * net.scale if kept_in == "buffer" else h)
    net.register_buffer("scale", torch.ones(()))
    model, scale = either.wrap(net), torch.ones(())
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(5):
        out = model(batch(9) * (scale if kept_in == "variable" else 1))
        spread = out.detach()[batch(step)[:, 0] == 0, 0].std() if step == 2 else scale  # fault
        optimizer.zero_grad()
        out.square().mean().backward()
        optimizer.step()
        scale = 0.9 * scale + 0.1 * spread
        net.scale.copy_(scale)
    finding = either.only_finding()
    blames(finding, "forward", "std")
    assert (finding.global_step, finding.summary) == (2, "std of fewer than two values")


def test_what_a_loader_delivered_or_a_constant_put_there_is_an_input(either):
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, step):
            return normalised(batch(step))

    def with_a_constant(step):
        x = batch(9) * 2
        x[1, 1] = math.nan if step == 2 else 0.0
        return x + 1

    loader = iter(DataLoader(Rows(), None))
    for batches in (lambda _: next(loader) * 2, with_a_constant):
        train(either.wrap(Around()), batches=batches)
    found = [(each.step, each.cause.phase, each.cause.HasField("op")) for each in either.findings()]
    assert found == [(2, "input", False)] * 2


def test_of_two_origins_the_one_that_is_discarded_is_not_named(either):
    def prepare(x):
        return torch.stack([(x - 9).sqrt(), normalised(x)])[torch.tensor(1)[None]][0]

    train(either.wrap(Around()), batches=lambda step: prepare(batch(step)))
    blames(either.only_finding(), "forward", "div")


def test_of_two_origins_that_both_matter_the_first_is_named(either):
    def sinkhorn(step):
        shares = ((batch(9) - 0.9) * (1e4 if step == 2 else 1)).exp()  # fault
        shares[:, 0] *= step != 2
        for dimension in (0, 1, 0, 1):
            shares = shares / shares.sum(dimension, keepdim=True)
        return shares

    train(either.wrap(Around()), batches=sinkhorn)
    blames(either.only_finding(), "forward", "exp")


def test_two_origins_in_one_tensor_of_which_a_part_is_used_are_not_guessed_between(either):
    def prepare(x):
        return torch.stack([(x - 9).sqrt(), normalised(x)])[1]

    train(either.wrap(Around()), batches=lambda step: prepare(batch(step)))
    finding = either.only_finding()
    assert (finding.verdict, finding.cause.ListFields()) == ("inconclusive", [])
    assert "div at" in finding.evidence.notes[0] and "sqrt at" in finding.evidence.notes[0]


def simulate(operations):
    state = torch.ones(4)
    for _ in range(operations):
        state = torch.mul(state, 1.0)
    return torch._C._len_torch_function_stack()


def test_a_simulator_is_left_alone_and_an_origin_behind_it_is_named_when_it_recurs(either):
    modes = []

    def batches(step):
        modes.append(simulate(8_000))
        return normalised(batch(step, zero_at=step if step in (4, 6) else -1))

    train(either.wrap(Around(), on_nonfinite="skip"), steps=7, batches=batches)
    assert modes[3:5] == [0, 0]
    first, second = either.findings()
    assert (first.step, first.verdict, first.cause.ListFields()) == (4, "inconclusive", [])
    assert "32 operations" in first.evidence.notes[0]
    blames(second, "forward", "div", step=6)


def test_what_is_kept_alive_between_steps_is_bounded(either):
    held = []

    def batches(step):
        for _ in range(12):
            held.append(
                torch.UntypedStorage._weak_ref((x := torch.ones(1 << 20)).untyped_storage())
            )
            x + 1
        return batch(step)

    _optimizer = train(_model := either.wrap(Around()), batches=batches)
    alive = sum(not torch.UntypedStorage._expired(each) for each in held)
    assert 0 < alive * (4 << 20) <= log.MAX_CONTEXT_BYTES


def limit(model):
    for parameter in model.parameters():
        parameter.grad.mul_(parameter.grad.norm().clamp(max=1) / parameter.grad.norm())  # fault


def by_rebinding(model):
    for parameter in model.parameters():
        parameter.grad = parameter.grad / parameter.grad.abs().max()  # fault


def through_data(model):
    for parameter in model.parameters():
        parameter.grad.data.div_(parameter.grad.norm())  # fault


def train_with(model, optimizer, after_backward=lambda model: None, skipped=()):
    """Step 2 has no labelled sample, so its gradient is 0."""
    for step in range(5):
        if step not in skipped:
            optimizer.zero_grad()
            (model(batch(step + 3)).square().mean() * (step != 2)).backward()
            after_backward(model)
            optimizer.step()


@pytest.mark.parametrize("change", [limit, by_rebinding, through_data])
@pytest.mark.parametrize("where", ["loop", "hook"])
def test_after_backward(either, change, where):
    optimizer = torch.optim.Adam((model := either.wrap(Around())).parameters())
    if where == "hook":
        optimizer.register_step_pre_hook(lambda *_: change(model))
        train_with(model, optimizer)
    else:
        train_with(model, optimizer, change)
    finding = either.only_finding()
    blames(finding, "after_backward", "div")
    assert (finding.cause.tensor, finding.evidence.weights_poisoned) == ("first.weight", True)


def test_clipping_to_a_limit_that_is_nan_does_not_blame_the_optimizer(either):
    def clip(model):
        limit = 1.0 if next(model.parameters()).grad.any() else math.nan
        nn.utils.clip_grad_norm_(model.parameters(), limit)

    train_with(model := either.wrap(Around()), torch.optim.Adam(model.parameters()), clip)
    finding = either.only_finding()
    assert (finding.step, finding.cause.phase) == (2, "after_backward")


def test_in_a_hook_after_the_update(either):
    optimizer = torch.optim.Adam((model := either.wrap(net := Around())).parameters())

    def rescale(*_):
        weight = net.first.weight
        weight.data.mul_(weight.grad.norm() / weight.grad.norm())  # fault

    optimizer.register_step_post_hook(rescale)
    train_with(model, optimizer)
    blames(either.only_finding(), "optimizer", "div")


def test_a_hook_that_no_replay_runs_is_named_and_no_host_is_accused(either):
    def normalise(parameter):
        parameter.grad /= parameter.grad.norm()

    model = either.wrap(net := Around())
    net.first.weight.register_post_accumulate_grad_hook(normalise)
    train_with(model, torch.optim.Adam(model.parameters()))
    finding = either.only_finding()
    assert (finding.step, finding.verdict) == (2, "inconclusive")
    assert f"test_earlier.py:{normalise.__code__.co_firstlineno}" in finding.evidence.notes[0]


def test_a_gradient_too_large_to_copy_is_still_followed(either):
    model = either.wrap(nn.Sequential(nn.Linear(4, 300_000, bias=False)))
    train_with(model, torch.optim.SGD(model.parameters(), lr=0.01), through_data)
    blames(either.only_finding(), "after_backward", "div")


def test_weights_that_the_script_normalises_between_steps(either):
    model = either.wrap(net := Around())
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(4):
        with torch.no_grad():
            net.first.weight[1] *= step != 2
            net.first.weight.div_(net.first.weight.norm(dim=1, keepdim=True))  # fault
        train(model, steps=1, optimizer=optimizer)
    finding = either.only_finding()
    blames(finding, "forward", "div")
    assert (finding.cause.tensor, finding.evidence.weights_poisoned) == ("first.weight", True)


def test_the_trial_move_of_sharpness_aware_training(alone):
    optimizer = torch.optim.SGD((net := Around()).parameters(), lr=0.01)
    for step in range(4):
        optimizer.zero_grad()
        (net(batch(9)).square().mean() * (step != 2)).backward()
        with torch.no_grad():
            for parameter in net.parameters():
                parameter.add_(parameter.grad / parameter.grad.norm(), alpha=0.01)  # fault
        train(net, steps=1, optimizer=optimizer)
    blames(alone.only_finding(), "after_backward", "div")


def test_a_teacher_that_the_script_averages(either):
    teacher = Around().requires_grad_(False)

    def batches(step):
        share = torch.ones(()) / (2 - step)  # fault
        teacher.first.weight.mul_(1 - share).add_(share * torch.ones_like(teacher.first.weight))
        return batch(9) * teacher(batch(9)).mean()

    train(either.wrap(Around()), batches=batches)
    blames(either.only_finding(), "forward", "div")


def test_an_update_by_hand(either):
    model = either.wrap(Around())
    for step in range(5):
        model.zero_grad()
        (model(batch(9)).square().mean() * (step != 2)).backward()
        for parameter in model.parameters():
            parameter.data -= 0.01 * parameter.grad / parameter.grad.abs().max()  # fault
    blames(either.only_finding(), "after_backward", "div")


@pytest.mark.parametrize(("phase", "op"), [("after_backward", "div"), ("backward", "SqrtBackward")])
def test_gradients_that_the_script_takes_and_sets_itself(alone, phase, op):
    optimizer = torch.optim.SGD((net := Around()).parameters(), lr=0.01)
    for step in range(4):
        loss = net(batch(9)).square().mean() * (step != 2)
        loss = loss.sqrt() if phase == "backward" else loss  # fault
        gradients = torch.autograd.grad(loss, list(net.parameters()))
        for parameter, gradient in zip(net.parameters(), gradients, strict=True):
            parameter.grad = gradient / gradient.norm()  # fault
        optimizer.step()
    blames(alone.only_finding(), phase, op)


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "steps": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for parameter in group["params"]:
                mean = self.state[parameter].setdefault("mean", torch.zeros_like(parameter))
                mean.mul_(0.9).add_(parameter.grad / parameter.grad.norm())  # fault
                parameter.sub_(mean, alpha=group["lr"] / group["steps"])


def test_in_the_scripts_own_optimizer(either):
    train_with(model := either.wrap(Around()), Lion(model.parameters()))
    finding = either.only_finding()
    blames(finding, "optimizer", "div")
    assert (finding.cause.tensor, finding.evidence.weights_poisoned) == ("first.weight", True)


@pytest.mark.parametrize("action", ["skip", "stop"])
@pytest.mark.parametrize(("kind", "change"), [(torch.optim.Adam, limit), (Lion, lambda _: None)])
def test_skip_and_stop_come_before_weights_or_state_change(either, action, kind, change):
    by_hand = copy.deepcopy(net := Around())
    unaudited = kind(either.unaudited(by_hand).parameters())
    train_with(by_hand, unaudited, change, skipped=[2] if action == "skip" else [2, 3, 4])
    optimizer = kind((model := either.wrap(net, on_nonfinite=action)).parameters())
    try:
        train_with(model, optimizer, change)
    except gradaudit.TrainingStopped:
        assert action == "stop"
    for ours, theirs in ((net, by_hand), (optimizer, unaudited)):
        ours, theirs = ours.state_dict(), theirs.state_dict()
        torch.testing.assert_close(
            ours.get("state", ours), theirs.get("state", theirs), rtol=0, atol=0
        )
    finding = either.only_finding()
    assert (finding.step, finding.evidence.action, finding.evidence.weights_poisoned) == (
        2,
        action,
        False,
    )


def normal(model, x):
    return torch.distributions.Normal(model(normalised(x)), 1.0, validate_args=True).sample()


def multinomial(model, x):
    return torch.multinomial(model(normalised(x)).softmax(-1), 1)


def asserted(model, x):
    assert not model(normalised(x)).isnan().any()


def roll_out(model, act):
    def batches(step):
        with torch.no_grad():
            act(model, batch(step))
        return batch(9)

    train(model, batches=batches)


@pytest.mark.parametrize("act", [normal, multinomial, asserted])
@pytest.mark.usefixtures("verdict_at_once")
def test_a_nan_that_ends_the_job_in_a_rollout(either, act, monkeypatch):
    model = either.wrap(Around())
    with pytest.raises((ValueError, RuntimeError, AssertionError)) as raised:
        roll_out(model, act)
    monkeypatch.setattr(sys, "last_value", raised.value, raising=False)
    finding = either.only_finding()
    blames(finding, "forward", "div")
    assert "ended on it" in finding.evidence.notes[-1]


def test_a_nan_that_ends_the_job_inside_the_model(either, monkeypatch):
    def middle(h, x):
        return torch.distributions.Categorical(logits=normalised(h * x), validate_args=True).logits

    model = either.wrap(Around(middle))
    with pytest.raises(ValueError):
        roll_out(model, lambda model, x: model(x))
    with pytest.raises(SystemExit):
        sys.exit(1)
    blames(either.only_finding(), "forward", "div", module="")


def test_an_error_over_a_gradient_that_has_its_finding_is_no_second_one(either, monkeypatch):
    model = either.wrap(Around(lambda h, x: (h * x).abs().sqrt()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with pytest.raises(RuntimeError, match="non-finite") as raised:
        for step in range(3):
            optimizer.zero_grad()
            model(batch(step)).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
    monkeypatch.setattr(sys, "last_value", raised.value, raising=False)
    assert either.only_finding().cause.op == "SqrtBackward0"


def test_clipping_and_a_running_total_cost_no_second_read(either, monkeypatch):
    def after_backward(model):
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        total.add_(1)

    total, model = torch.zeros(()), either.wrap(Around())
    monkeypatch.setattr(
        AuditedModel, "gradients_made_nonfinite", lambda _: pytest.fail("read again")
    )
    train_with(model, torch.optim.SGD(model.parameters(), lr=0.01), after_backward)
    assert (total, either.findings()) == (5, [])


@pytest.mark.usefixtures("verdict_at_once")
def test_a_generation_whose_cache_the_call_fills(either, monkeypatch):
    class Cached(Around):
        def forward(self, x, cache=None):
            cache = [] if cache is None else cache
            cache.append(normalised(x))
            return super().forward(sum(cache))

    def generate(model, x):
        torch.multinomial(model(x, []).softmax(-1), 1)

    with pytest.raises(RuntimeError) as raised:
        roll_out(either.wrap(Cached()), generate)
    monkeypatch.setattr(sys, "last_value", raised.value, raising=False)
    blames(either.only_finding(), "forward", "div", module="")


def test_a_nan_in_evaluation_that_ends_no_job_is_no_alarm(either):
    def evaluate(model, x):
        F.mse_loss(model(normalised(x)), x).item()
        try:
            normal(model, x)
        except ValueError:
            caught.append(1)

    caught, exit = [], sys.exit
    roll_out(model := either.wrap(Around()), evaluate)
    with torch.no_grad():
        evaluate(model, batch(2))
    assert ATTACHMENT.agent is not None
    assert (either.findings(), caught, sys.exit) == ([], [1, 1], exit)


def test_a_huge_operand_is_followed_to_the_row_of_its_parameter(either):
    net = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.LayerNorm(4))
    net[0].weight.data[7] = 1e30
    train(either.wrap(net), batches=lambda step: torch.tensor([1, 5 + step]), steps=3)
    finding = either.only_finding()
    assert (finding.cause.op, finding.cause.module, finding.cause.tensor) == (
        "layer_norm",
        "2",
        "0.weight",
    )
    assert "0.weight holds 1e+30 in row 7" in finding.summary


@pytest.mark.parametrize(
    "source", ["x of the model holds 1e+30 in row 3", "exp at test_earlier.py"]
)
def test_a_huge_operand_is_followed_to_an_input_or_an_operation(either, source):
    def middle(h, x):
        return (h * (x == 0).mul(60).exp()).square()

    def batches(step):
        return batch(step).masked_fill(batch(step) == 0, 1e30 if "model" in source else 0)

    train(either.wrap(Around(middle)), batches=batches, steps=3)
    assert source in either.only_finding().summary


def spread_of(x):
    return x[x[:, 0] > 0.1, 0][:1].repeat(2 - int(x.min() == 0)).std()  # fault


class Rescaled(Around):
    def forward(self, x):
        return super().forward(x) / (1 + spread_of(x).item())


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("where", ["model", "loss", "batch"])
def test_a_nan_that_passes_through_item_is_blamed_where_it_was_made(either, where):
    def loss(out, x):
        scale = 1 + spread_of(x + 0 * out).item() if where == "loss" else 1
        return (out * torch.tensor(scale)).square().mean()

    def batches(step):
        return batch(step) * (1 + spread_of(batch(step)).item() if where == "batch" else 1)

    train(either.wrap(Rescaled() if where == "model" else Around()), loss, batches=batches)
    finding = either.only_finding()
    assert (finding.step, finding.cause.op) == (2, "std"), finding
    assert "# fault" in source_of(finding.cause.site)


@pytest.mark.filterwarnings("ignore:std")
def test_a_nan_that_an_earlier_step_has_read_blames_no_operation_that_uses_it(either):
    class Remembering(Around):
        def __init__(self):
            super().__init__()
            self.scale = 1.0

        def forward(self, x):
            out, self.scale = super().forward(x) * self.scale, 1 + spread_of(x).item()
            return out

    train(either.wrap(Remembering()))
    finding = either.only_finding()
    assert (finding.step, finding.cause.HasField("op")) == (3, False)
    assert "the attribute scale held one" in finding.evidence.notes[0]
