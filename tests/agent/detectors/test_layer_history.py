"""What is kept of each layer, and in how much room."""

import math

import pytest
import torch
from torch import nn

from gradaudit.detectors.layer_history.limits import Limits
from gradaudit.detectors.layer_history.sampling import Plan, Sample, layers_of
from gradaudit.detectors.layer_history.series import Series
from gradaudit.measure.readings import Readings
from gradaudit.model.network import Network
from gradaudit_auditor.correlate.layers import Layers


def test_a_sample_has_each_layers_norms_with_the_loss_scale_undone():
    layer = nn.Linear(4, 4, bias=False)
    nn.init.constant_(layer.weight, 2.0)
    layer.weight.grad = torch.full((4, 4), 8.0)
    sample = Sample(Plan([[layer.weight]]), 0, torch.device("cpu"))
    sample.after_backward(torch.tensor(24.0))
    sample.loss_scale = 8.0
    sample.before_update()
    layer.weight.data -= 0.5
    sample.after_update()
    sample.send(readings := Readings(), lambda: None)
    readings.flush(torch.device("cpu"))
    assert sample.numbers() == pytest.approx([4, 8, 0.25, 3, math.nan, 8], nan_ok=True)


def test_a_model_of_very_many_layers_is_kept_by_block():
    net = nn.Sequential(*(nn.Sequential(nn.Identity(), nn.PReLU(), nn.PReLU()) for _ in range(600)))
    assert list(layers_of(Network([net], net.parameters()))) == list(map(str, range(600)))


def test_a_million_steps_of_a_thousand_layers_fit_in_two_megabytes_and_keep_both_ends():
    series, steps = Series([f"blocks.{each}" for each in range(1000)]), range(0, 1_000_000, 128)
    numbers = bytes(4 * 3003)
    for step in steps:
        series.add(step, numbers)
    stored = Layers.of(series.message())
    assert len(stored.numbers) < 2 << 20
    assert (stored.steps[0], stored.steps[-40:]) == (0, list(steps[-40:]))
    assert max(b - a for a, b in zip(stored.steps, stored.steps[1:], strict=False)) < 50_000


@pytest.fixture
def warnings(monkeypatch):
    """The layer that is nearest to its limit, at each sample that has one."""
    found, judge = [], Limits.judge

    def noting(limits, outputs):
        judge(limits, outputs)
        found.extend(limits.near[:1])

    monkeypatch.setattr(Limits, "judge", noting)
    # An earlier test of this process may have compiled something.
    monkeypatch.setattr("gradaudit.detectors.layer_history.has_compiled", lambda: False)
    return found


def train(running, growth, dtype, steps=130):
    """One block grows from step 60."""
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(3)))
    model = running.wrap(net, ignore="gradient_spike") if running else net
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for step in range(steps):
        with torch.autocast("cpu", dtype):
            loss = model(torch.randn(16, 8)).float().tanh().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for each in net[1].parameters():
            each.data *= growth if step >= 60 else 1
        assert not torch.nn.modules.module._global_forward_hooks
    return net.state_dict()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_layer_that_runs_away_is_named_long_before_it_overflows(alone, warnings, dtype):
    weights = train(alone, 1.04, dtype)
    assert alone.findings() == []
    assert 80 < warnings[0].step < 110
    first = warnings[-1]
    assert (first.module, first.measure, first.dtype) == ("1.1", "output", str(dtype)[6:])
    due = first.step + math.log(first.limit / first.value) / math.log(1.04**2)
    assert first.step + first.steps_left == pytest.approx(due, rel=0.2)
    alone.unaudited(None)
    torch.testing.assert_close(train(None, 1.04, dtype), weights, rtol=0, atol=0)


def test_a_healthy_run_in_float16_is_near_no_limit(alone, warnings):
    train(alone, 1, torch.float16)
    assert warnings == []
