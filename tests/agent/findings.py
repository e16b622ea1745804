"""Reading findings back, and a training loop for the tests that need nothing special."""

import torch
from torch import nn

from gradaudit.report.spool import read_spooled, spooled_files


def read_findings(folder):
    batches = [read_spooled(path) for path in spooled_files(folder)]
    pairs = [(batch.rank.rank, batch.findings[0]) for batch in batches]
    return sorted(pairs, key=lambda pair: pair[1].time)


def source_of(site):
    """The line that a site names. Tests mark the one they expect with a comment."""
    assert site.source, "no line was named"
    return site.source[site.line - site.source_start]


class Around(nn.Module):
    """Two layers with a function of the hidden state and the input between them."""

    def __init__(self, middle=lambda hidden, x: hidden):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.middle = middle
        self.last = nn.Linear(4, 4)

    def forward(self, x):
        return self.last(self.middle(self.first(x), x))


def batch(step, *, zero_at=2):
    x = torch.rand(6, 4, generator=torch.Generator().manual_seed(step)) + 0.5
    if step == zero_at:
        x[3] = 0
    return x


def train(model, loss=lambda out, x: out.square().mean(), steps=4, batches=batch, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        x = batches(step)
        value = loss(model(x), x)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
    return optimizer
