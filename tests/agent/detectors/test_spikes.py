"""Spikes: which steps are one, what caused them, and dropping them."""

import random
from pathlib import Path

import pytest
import torch
from torch import nn

from agent.findings import source_of
from gradaudit.capsule.replay import REPRODUCED, replay_capsule
from gradaudit.detectors.gradient_spike.spread import Spread

AT = 30


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(4))
        self.body = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, x):
        return self.body(torch.sqrt(x - 1e-9 * self.offset + (self.offset - self.offset.detach())))


def data(step, size=32):
    generator = torch.Generator().manual_seed(step)
    return torch.rand(size, 4, generator=generator) + 0.5, torch.rand(size, 1) * 0 + 3


def train(model, plant=lambda step, x, y, optimizer: None, steps=AT + 3, left_out=(), size=None):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    for step in range(steps):
        x, y = data(step, size(step) if size else 32)
        weight = plant(step, x, y, optimizer) or 1
        optimizer.zero_grad()
        (weight * ((model(x) - y).square() / y).sum()).backward()  # The loss.
        if step not in left_out:
            optimizer.step()  # The update.
    return optimizer


def spikes_in(norms):
    spread, found = Spread(), []
    for step, norm in enumerate(norms):
        if spread.is_spike(norm):
            found.append(step)
        else:
            spread.add(norm)
    return found


@pytest.mark.parametrize("deviation", [0.02, 0.3, 1, 2])
def test_noise_of_any_width_has_no_spikes_and_hides_no_huge_one(deviation):
    rng = random.Random(0)
    norms = [rng.lognormvariate(0, deviation) for _ in range(20_000)]
    assert spikes_in([*norms, 1e7]) == [20_000]


def test_five_times_a_steady_norm_is_a_spike_although_the_run_began_higher():
    rng = random.Random(0)
    norms = [(1 + 50 * 0.8**step) * rng.uniform(0.98, 1.02) for step in range(200)]
    assert spikes_in([*norms, 5]) == [200]


def test_a_sentinel_is_blamed_on_its_input_and_its_capsule_replays(either):
    def plant(step, x, y, optimizer):
        if step == AT:
            x[3] = 1e8

    train(either.wrap(Net()), plant)
    finding = either.only_finding()
    assert (finding.step, finding.cause.phase, finding.cause.op) == (AT, "input", "")
    assert finding.evidence.argument == "x of the model"
    assert replay_capsule(Path(finding.evidence.capsule), debug=False).status == REPRODUCED


@pytest.mark.parametrize(
    ("index", "phase", "op", "line"),
    [(0, "backward", "SqrtBackward0", "torch.sqrt"), (1, "forward", "div", "The loss")],
)
def test_an_operation_that_amplifies_is_named(either, index, phase, op, line):
    def plant(step, x, y, optimizer):
        if step == AT:
            (x, y)[index][3] = (1e-11 + 1e-9 * abs(net.offset).max().item()) * 10**index

    net = Net()
    train(either.wrap(net), plant, steps=AT + 1)
    finding = either.only_finding()
    assert (finding.cause.phase, finding.cause.op) == (phase, op)
    assert line in source_of(finding.cause.site)
    assert any("in an ordinary step" in note for note in finding.evidence.notes)


@pytest.mark.parametrize("what", ["learning rate", "second moment", "times as far"])
def test_an_update_is_named_with_what_changed(either, what, request):
    if what == "second moment":  # By a late verdict, the spike itself has raised it.
        request.getfixturevalue("verdict_at_once")

    def plant(step, x, y, optimizer):
        if step == AT and what == "learning rate":
            optimizer.param_groups[0]["lr"] = 3.0
        elif step == AT and what == "times as far":
            optimizer.param_groups[0].update(weight_decay=2e5, decoupled_weight_decay=True)
        elif step == AT:
            for state in optimizer.state.values():
                state["exp_avg"] *= 3e4

    net = Net()
    net.offset.requires_grad_(False)
    train(either.wrap(net), plant, steps=AT + 2)
    finding = either.only_finding()
    assert (finding.step, finding.cause.phase) == (AT + 1, "optimizer")
    assert "The update" in source_of(finding.cause.site)
    assert what in finding.evidence.why


def test_weights_that_the_script_wrote_are_not_blamed_on_an_update(either):
    def plant(step, x, y, optimizer):
        if step == AT:
            net.body[2].bias.data += 1e4

    net = Net()
    train(either.wrap(net), plant, steps=AT + 1)
    finding = either.only_finding()
    assert not finding.cause.HasField("phase")
    assert "not this step's batch" in finding.evidence.why


def test_a_large_batch_under_a_summed_loss_is_no_spike(either):
    train(either.wrap(Net()), size=lambda step: 3200 if step == AT else 32)
    assert either.findings() == []


@pytest.mark.parametrize(
    ("reduction", "usual", "once"), [("sum", 4, 400), ("mean", 400, 1)], ids=["long", "short"]
)
def test_a_sequence_of_rare_length_in_padded_batches_is_no_spike(either, reduction, usual, once):
    model = either.wrap(nn.Embedding(64, 64))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-30)
    for step in range(AT + 1):
        tokens = torch.randint(2 if reduction == "sum" else 64, (1, 400))
        labels = tokens.masked_fill(torch.arange(400) >= (once if step == AT else usual), -100)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens).mT, labels, reduction=reduction).backward()
        optimizer.step()
    assert either.findings() == []


def in_a_loop(model, length):
    yield sum(model(torch.ones(4)) for _ in range(length)).sum()


def in_the_first_micro_batch(model, length):
    yield from (model(torch.ones(each, 4)).sum() for each in (length, 2))


def masked_by_its_length(model, length):
    yield (model(torch.ones(1, 80, 4))[..., 0] * (torch.arange(80) < length[:, None])).sum()


@pytest.mark.parametrize("losses", [in_a_loop, in_the_first_micro_batch, masked_by_its_length])
def test_a_long_sequence_under_a_summed_loss_is_no_spike(alone, losses):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-30)
    for step in range(AT + 1):
        optimizer.zero_grad()
        for loss in losses(model, torch.tensor([80 if step == AT else 2])):
            loss.backward()
        optimizer.step()
    assert alone.findings() == []


def test_a_task_with_a_weight_of_its_own_is_taken_back_the_second_time(alone):
    train(alone.wrap(Net()), lambda step, *_: 25 if step in (AT, AT + 17) else 1, steps=AT + 19)
    assert [each.severity for each in alone.findings()] == ["info", "info"]


@pytest.mark.parametrize(("scale", "found"), [(-1, []), (-1e3, [("input", 99)])])
def test_a_hard_batch_in_a_converged_run_is_no_spike(either, scale, found):
    model = either.wrap(nn.Linear(8, 1), capsule_mb=0)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.3)
    for step in range(100):
        y = torch.randn(32, 1).sign()
        x = y + 0.3 * torch.randn(32, 8)
        x[3] *= scale if step == 99 else 1
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(x), (y + 1) / 2).backward()
        optimizer.step()
    assert [(each.cause.phase, each.step) for each in either.findings()] == found


def test_a_level_that_the_script_has_moved_for_good_is_taken_back(alone):
    train(alone.wrap(Net()), lambda step, *_: 25 if step >= AT else 1, steps=AT + 9)
    assert [(each.step, each.severity) for each in alone.findings()] == [(AT, "info")]


@pytest.mark.parametrize(("value", "op"), [(1e-6, "div"), (1.0, "")])
def test_an_operation_before_the_model_is_told_from_the_data(either, value, op):
    model = either.wrap(nn.Linear(4, 1), capsule_mb=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for step in range(AT + 1):
        x, y = data(step)
        if step == AT:
            x[3, 0], y[3] = 1e6 * value, value
        x = x / y  # The scaling.
        optimizer.zero_grad()
        (model(x + 1) - 3).square().mean().backward()
        optimizer.step()
    cause = either.only_finding().cause
    assert (cause.phase, cause.op) == ("forward" if op else "input", op)
    assert not op or "The scaling" in source_of(cause.site)


def test_a_normalisation_of_equal_values_is_named(alone):
    net = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8, eps=1e-12), nn.Linear(8, 1))
    nn.init.zeros_(net[0].bias)
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-30)
    for step in range(AT + 1):
        x, y = data(step)
        x[3] *= step != AT
        optimizer.zero_grad()
        (net(x) - y).square().mean().backward()
        optimizer.step()
    cause = alone.only_finding().cause
    assert (cause.op, cause.module) == ("NativeLayerNormBackward0", "1")


def test_a_rare_task_is_taken_back_once_it_recurs(alone):
    def weight(step, *_):
        return torch.tensor(25.0 if step % 40 == 39 else 1.0)

    train(alone.wrap(Net()), weight, steps=170)
    assert [(each.step, each.severity) for each in alone.findings()] == [
        (step, "info") for step in (39, 79, 119)
    ]


def test_skip_ends_as_a_script_that_leaves_those_steps_out(either):
    def plant(step, x, y, optimizer):
        if step in (AT, AT + 4):
            x[3] = 1e8

    results = []
    for audited in (False, True):
        torch.manual_seed(0)
        net = Net()
        model = either.wrap(net, on_spike="skip") if audited else either.unaudited(net)
        optimizer = train(model, plant, AT + 8, left_out=() if audited else (AT, AT + 4))
        results.append((net.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert [each.evidence.action for each in either.findings()] == ["skip", "skip"]


def test_skip_does_not_starve_a_run_whose_level_has_moved(either):
    model = either.wrap(Net(), on_spike="skip", capsule_mb=0)
    optimizer = train(model, lambda step, *_: 1e4 if step >= AT else 1, steps=AT + 20)
    assert {int(each["step"]) for each in optimizer.state.values()} == {AT + 20 - 5}


def test_skip_under_a_scaler_ends_as_a_script_that_leaves_the_step_out(either):
    results = []
    for audited in (False, True):
        torch.manual_seed(0)
        net, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=8, growth_interval=7)
        model = either.wrap(net, on_spike="skip") if audited else either.unaudited(net)
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)
        for step in range(AT + 8):
            x, y = data(step)
            y[3] *= 1e5 if step == AT else 1
            optimizer.zero_grad()
            scaler.scale((model(x) - y).square().sum()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if audited or step != AT:
                scaler.step(optimizer)
            scaler.update()
        results.append((net.state_dict(), optimizer.state_dict()["state"], scaler.get_scale()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert (either.only_finding().step, either.only_finding().evidence.action) == (AT, "skip")


@pytest.mark.parametrize("then", ["end", "training", "update"])
def test_a_backward_from_other_lines_is_a_spike_only_if_an_update_applies_it(either, then):
    model = either.wrap(Net())
    optimizer = train(model)
    optimizer.zero_grad()
    (1e4 * model(data(0)[0]).sum()).backward()
    if then == "update":
        optimizer.step()
    if then == "training":
        optimizer.zero_grad()
        model(data(0)[0]).mean().backward()
        optimizer.step()
    found = [(each.kind, each.severity) for each in either.findings()]
    assert found == [("gradient_spike", "warning" if then == "update" else "info")]
