"""Weights that go bad long after the first updates, when most updates are no longer scanned."""

import math

import pytest
import torch
from torch import nn

from agent.findings import Around, batch, train
from gradaudit.measure.weights import Finiteness

LATE = 21


def healthy(step):
    return batch(step, zero_at=None)


def settled(either, net, **settings):
    model, optimizer = either.wrap(net), torch.optim.AdamW(net.parameters(), **settings)
    train(model, steps=LATE, batches=healthy, optimizer=optimizer)
    return optimizer, lambda steps: train(model, steps=steps, batches=healthy, optimizer=optimizer)


def test_harmless_updates_are_scanned_one_in_16(either, monkeypatch):
    _, go_on = settled(either, Around())
    scans, original = [], Finiteness._scan
    monkeypatch.setattr(Finiteness, "_scan", lambda *args: scans.append(1) or original(*args))
    go_on(48)
    assert (len(scans), either.findings()) == (3, [])


def set_rate(optimizer, net):
    optimizer.param_groups[0]["lr"] = math.inf


def write_state(optimizer, net):
    optimizer.state[net.last.bias]["exp_avg_sq"][0] = -1


def reload_state(optimizer, net):
    saved = optimizer.state_dict()
    saved["state"][3] = saved["state"][3] | {"exp_avg": torch.full((4,), math.nan)}
    optimizer.load_state_dict(saved)


def hook_after_step(optimizer, net):
    optimizer.register_step_post_hook(lambda *_: net.last.bias.data.div_(0))


@pytest.mark.parametrize("plant", [set_rate, write_state, reload_state, hook_after_step])
def test_an_update_that_poisons_the_weights_is_named(either, plant, request):
    if plant is write_state:  # By a late verdict, the next gradient has reached the state too.
        request.getfixturevalue("verdict_at_once")
    optimizer, go_on = settled(either, net := Around())
    plant(optimizer, net)
    go_on(3)
    finding = either.only_finding()
    assert (finding.step, finding.cause.phase) == (LATE, "optimizer")


@pytest.mark.parametrize("steps", [LATE, 32])
def test_the_scripts_write_is_not_blamed_on_state_that_has_only_overflowed(either, steps):
    optimizer, go_on = settled(either, net := Around())
    optimizer.state[net.first.bias]["exp_avg_sq"][0] = math.inf
    go_on(steps - LATE)
    net.first.bias.data[0] = math.nan
    go_on(2)
    finding = either.only_finding()
    assert (finding.step, finding.cause.tensor) == (steps, "first.bias")
    assert not finding.cause.HasField("phase")


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.ones(8, 4))

    def forward(self, x):
        return x * self.rows[0]


@pytest.mark.parametrize("steps", [2, 30], ids=["at the end", "by a scan"])
def test_a_nan_that_no_step_uses_is_found_and_says_how_old_it_may_be(either, steps):
    _, go_on = settled(either, net := Table())
    net.rows.data[7] = math.nan
    go_on(steps)
    finding = either.only_finding()
    assert LATE < finding.step <= LATE + 16
    assert (finding.cause.tensor, finding.cause.HasField("phase")) == ("rows", False)
    assert "up to 16 updates earlier" in " ".join(finding.evidence.notes)


def test_a_mask_that_is_set_after_training_is_no_fault(either):
    settled(either, net := Around())
    net.last.bias.data[0] = -math.inf
    assert either.findings() == []
