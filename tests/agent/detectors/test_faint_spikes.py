"""Spikes that only one layer's gradient or the loss shows."""

import contextlib
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gradaudit.capsule.replay import REPRODUCED, replay_capsule

AT, BATCH = 40, 32
ROW = AT * BATCH + 5


class TwoTowers(nn.Module):
    """The side's gradient is a ten-thousandth of the whole."""

    def __init__(self):
        super().__init__()
        self.main, self.side = nn.Linear(6, 1), nn.Linear(6, 1)

    def forward(self, x, extra):
        return self.main(x) + 1e-4 * self.side(extra)


def table():
    rows = (AT + 6) * BATCH
    return torch.rand(rows, 6), torch.rand(rows, 6), 3 + torch.rand(rows, 1)


def train(model, columns, micro_batches=1, weight=lambda step: 0, left_out=None):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    for at, (x, extra, y) in enumerate(DataLoader(TensorDataset(*columns), BATCH // micro_batches)):
        step, last = at // micro_batches, (at + 1) % micro_batches == 0
        wrapped = hasattr(model, "no_sync")
        with model.no_sync() if wrapped and not last else contextlib.nullcontext():
            (F.l1_loss(model(x, extra), y) + weight(step)).backward()
        if last:
            if step != left_out:
                optimizer.step()
            optimizer.zero_grad()


def test_a_layer_that_spikes_alone_is_named_with_its_row_and_replays(either):
    columns = table()
    columns[1][ROW] = 5000
    train(either.wrap(TwoTowers()), columns)
    finding = either.only_finding()
    assert (finding.step, finding.cause.phase, finding.cause.rows) == (AT, "input", [ROW])
    assert "the gradient norm of `side`" in finding.summary
    result = replay_capsule(Path(finding.evidence.capsule), debug=False)
    assert result.status == REPRODUCED


def test_a_sentinel_that_only_the_loss_shows_is_found_in_any_micro_batch(either):
    columns = table()
    columns[2][ROW] = 99999
    train(either.wrap(TwoTowers()), columns, micro_batches=2)
    finding = either.only_finding()
    assert (finding.step, finding.cause.phase, finding.cause.rows) == (AT, "input", [ROW])
    assert finding.summary.startswith("the loss is")


def test_a_term_that_the_script_adds_to_the_loss_is_no_spike(either):
    train(either.wrap(TwoTowers()), table(), weight=lambda step: 1000 * (step >= AT))
    assert either.findings() == []


def test_one_process_skips_such_a_step(either):
    columns, results = table(), []
    columns[2][ROW] = 99999
    for audited in (False, True):
        torch.manual_seed(0)
        net = TwoTowers()
        model = either.wrap(net, on_spike="skip") if audited else either.unaudited(net)
        train(model, columns, left_out=None if audited else AT)
        results.append(net.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert either.only_finding().evidence.action == "skip"


def test_a_tanh_that_leaves_saturation_amplifies_nothing(alone):
    """As a critic's does in reinforcement learning, when a rollout meets new states."""
    model = nn.Sequential(nn.Linear(1, 1), nn.Tanh(), nn.Linear(1, 1))
    nn.init.ones_(model[2].weight)
    nn.init.constant_(model[0].weight, 2.0), nn.init.constant_(model[0].bias, 2.0)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    for step in range(110):
        states = 1 + torch.rand(BATCH, 1) / 10
        optimizer.zero_grad()
        (model(-states if step in (0, 100) else states) - 30).square().mean().backward()
        optimizer.step()
    assert alone.findings() == []
