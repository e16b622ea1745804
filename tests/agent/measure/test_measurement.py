"""What each backward leaves for the detectors: the loss, and each layer's norm."""

import math

import pytest
import torch
from torch import nn

from gradaudit.model.audited import AuditedModel


@pytest.fixture
def measured(monkeypatch):
    seen, original = [], AuditedModel.note_verdict

    def note_verdict(self, step):
        seen.append(step.measured)
        original(self, step)

    monkeypatch.setattr(AuditedModel, "note_verdict", note_verdict)
    return seen


@pytest.mark.parametrize("layers", [3, 100])
@pytest.mark.usefixtures("verdict_at_once")
def test_each_part_has_the_norm_of_its_own_parameters(either, measured, layers):
    net = nn.Sequential(*(nn.Linear(3, 3) for _ in range(layers)))
    model = either.wrap(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for _ in range(3):  # DDP reorders its buckets after the first.
        optimizer.zero_grad()
        loss = model(torch.randn(4, 3)).square().mean()
        loss.backward()
        step = measured[-1]
        assert list(step.losses) == [loss.item()]
        assert sorted(id(p) for part in step.parts for p in part) == sorted(
            map(id, net.parameters())
        )
        assert len(step.parts) >= min(layers, 64)
        norms = [math.hypot(*(p.grad.norm().item() for p in part)) for part in step.parts]
        assert step.part_norms == pytest.approx(norms, rel=1e-4, abs=1e-20)
        optimizer.step()
