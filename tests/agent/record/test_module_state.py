"""What is copied before each call, so that a replay can start where the call did."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from gradaudit.record.buffers import Buffers
from gradaudit.record.random_state import Generators
from gradaudit.record.scalars import Scalars

CHANGES = [
    lambda net: net(torch.randn(4, 3)),
    lambda net: setattr(net[0], "running_mean", torch.randn(3)),
    lambda net: setattr(net[1].running_var, "data", torch.rand(3)),
    lambda net: net[1].register_buffer("extra", torch.randn(random.randrange(4), 2)),
    lambda net: net[1].register_buffer("extra", torch.randn(2, 3).t()),
    lambda net: net[1].register_buffer("extra", None),
    lambda net: net[0].register_buffer("flags", torch.rand(5) > 0.5),
    lambda net: net[0].num_batches_tracked.unsqueeze_(0).squeeze_(),
    lambda net: net.double().float(),
]


@pytest.mark.parametrize("seed", range(10))
def test_each_copy_of_the_buffers_keeps_what_they_held(seed):
    random.seed(seed)
    net = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3))
    buffers, taken = Buffers(list(net.modules())), []
    for change in random.choices(CHANGES, k=20):
        taken.append(
            (buffers.copy(everything=True), {id(b): (b, b.clone()) for b in net.buffers()})
        )
        change(net)
    for copy, then in taken:
        values = {id(each.tensor): each.value for each in copy.saved()}
        assert values.keys() == then.keys()
        for key, (_, value) in then.items():
            torch.testing.assert_close(values[key], value, rtol=0, atol=0)


def test_attributes_are_followed_as_they_change_their_kind():
    class Counting(nn.Module):
        pass

    module = Counting()
    module.calls, module.cache = 0, None
    attributes, taken = Scalars([module]), []
    for name, value in [("calls", 1), ("cache", torch.ones(1)), ("cache", []), ("cache", 2.0)]:
        setattr(module, name, value)
        taken.append(attributes.copy())
    assert [{each.name: each.value for each in copy.attributes()} for copy in taken] == [
        {"training": True, "calls": 1, "cache": None},
        {"training": True, "calls": 1, "cache": torch.ones(1)},
        {"training": True, "calls": 1},
        {"training": True, "calls": 1, "cache": 2.0},
    ]


def test_a_quick_random_state_is_the_exact_one():
    draws = [lambda: None, random.random, lambda: random.gauss(0, 1), np.random.rand]
    draws += [lambda: random.seed(1), lambda: np.random.seed(1)]
    generators = Generators()
    for draw in random.Random(0).choices(draws, k=100):
        draw()
        state = generators.capture().decoded()
        assert state.python == random.getstate()
        np.testing.assert_equal(state.numpy, np.random.get_state(legacy=False))
