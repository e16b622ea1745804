"""What is kept of each layer, and in how much room."""

import math

import pytest
import torch
from torch import nn

from gradaudit.detectors.layer_history.sampling import Sample, layers_of
from gradaudit.detectors.layer_history.series import Series
from gradaudit.watch.network import Network
from gradaudit_auditor.correlate.layers import Layers


def test_a_sample_has_each_layers_norms_with_the_loss_scale_undone():
    layer = nn.Linear(4, 4, bias=False)
    nn.init.constant_(layer.weight, 2.0)
    layer.weight.grad = torch.full((4, 4), 8.0)
    sample = Sample([[layer.weight]], 0, torch.device("cpu"))
    sample.after_backward(torch.tensor(24.0), loss_scale=8.0)
    sample.before_update()
    layer.weight.data -= 0.5
    sample.after_update()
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
