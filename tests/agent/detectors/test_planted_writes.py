"""A write at a random place is reported exactly when it matters, by its line."""

import copy
import os
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from agent.findings import source_of

LAYERS = [
    lambda: nn.Linear(6, 6),
    lambda: nn.LayerNorm(6),
    lambda: nn.BatchNorm1d(6),
    lambda: nn.AvgPool1d(3, 1, 1),
    lambda: nn.MaxPool1d(3, 1, 1),
    lambda: nn.Conv1d(5, 5, 1),
    lambda: nn.Softmax(-1),
    nn.Tanh,
    nn.Sigmoid,
    nn.ReLU,
    nn.GELU,
]


def whole(h):
    h.mul_(1.5)  # whole


def column(h):
    h[:, 1] += 0.5  # column


def through_data(h):
    h.data.mul_(1.5)  # through_data


def through_data_view(h):
    h.data[0].sub_(0.5)  # through_data_view


class Net(nn.Module):
    def __init__(self, rng):
        super().__init__()
        rest = (rng.choice(LAYERS)() for _ in range(rng.randint(2, 5)))
        self.layers = nn.ModuleList([nn.Linear(6, 6), *rest, nn.Linear(6, 6)])
        self.write = rng.choice([whole, column, through_data, through_data_view])
        self.place = rng.randrange(len(self.layers) - 1)
        # The write comes before the next layer has used the tensor, or after.
        self.late = rng.random() < 0.5
        self.reentrant = rng.choice([None, None, False])
        self.out_of_place = False

    def written(self, h):
        h = h.clone() if self.out_of_place else h
        self.write(h)
        return h

    def body(self, h):
        for index, layer in enumerate(self.layers):
            follows = index == self.place + 1
            before = self.written(h) if follows and not self.late else h
            h = layer(before)
            if follows and self.late:
                self.written(before)
        return h

    def forward(self, x):
        if self.reentrant is None:
            return self.body(x)
        return checkpoint(self.body, x, use_reentrant=self.reentrant)


def gradients(model, x):
    try:
        model(x).square().sum().backward()
    except RuntimeError as error:
        assert "inplace operation" in str(error)
        return None
    return torch.cat([each.grad.flatten() for each in model.parameters()])


@pytest.mark.parametrize("seed", range(int(os.environ.get("PLANTINGS", 80))))
def test_a_planted_write(request, seed):
    audit = request.getfixturevalue("solo" if seed % 2 else "alone")
    torch.manual_seed(seed)
    net, x = Net(random.Random(seed)), torch.randn(5, 6)
    twin, unaudited = copy.deepcopy(net), copy.deepcopy(net)
    twin.out_of_place = True
    right, actual = (gradients(audit.unaudited(each), x) for each in (twin, unaudited))
    audited = gradients(audit.wrap(net, deep_every=1), x)
    findings = audit.findings()
    if actual is None:
        assert audited is None
        expected = ["version_conflict"]
    else:
        assert torch.equal(audited, actual)
        expected = [] if torch.equal(actual, right) else ["silent_mutation"]
    assert [finding.kind for finding in findings] == expected
    for finding in findings:
        assert source_of(finding.cause.site).endswith(f"# {net.write.__name__}")
