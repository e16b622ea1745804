"""The samples that a fault lies in. The batch need not be the first dimension."""

import pytest
import torch
from torch import nn


class Sequences(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths=None):
        out = self.layer(x / x.sum(-1, keepdim=True))
        return out[0] if isinstance(out, tuple) else out


@pytest.mark.parametrize(
    ("layer", "lengths", "samples"),
    [
        (lambda: nn.GRU(4, 4, batch_first=True), None, [5]),
        (lambda: nn.GRU(4, 4), torch.full((3,), 7), [1]),
        (lambda: nn.Linear(4, 4), torch.full((3,), 7), [1]),
        (lambda: nn.GRU(4, 4), None, []),
        (lambda: nn.Linear(4, 4), None, []),
    ],
)
def test_samples_are_named_only_along_a_dimension_known_to_be_the_batch(
    solo, layer, lengths, samples
):
    x = torch.ones(7, 3, 4)
    x[5, 1] = 0
    model = solo.wrap(Sequences(layer()))
    model(x, lengths).sum().backward()
    finding = solo.only_finding()
    assert (finding.cause.op, list(finding.evidence.samples)) == ("div", samples)
