"""Spikes planted at random. `PLANTED_SPIKES=500 pytest -s` prints how many got their cause."""

import os
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from agent.conftest import group_of_one, solo  # noqa: F401
from agent.findings import source_of

# What a planted value does, and the phase, operation and value that it takes.
OPERATIONS = {
    "divide": (lambda h, s: h / s, "forward", "div", 1e-5),
    "exp": (lambda h, s: h * torch.exp(s), "forward", "exp", 11.0),
    "root": (lambda h, s: h + torch.sqrt(h - h.detach() + s), "backward", "Sqrt", 1e-12),
    "log": (lambda h, s: h + torch.log(h - h.detach() + s), "backward", "Log", 1e-6),
}


class Net(nn.Module):
    def __init__(self, operation, activation):
        super().__init__()
        self.first, self.operation = nn.Linear(6, 16), operation
        self.rest = nn.Sequential(nn.Linear(16, 16), activation(), nn.Linear(16, 1))

    def forward(self, x, side):
        return self.rest(self.operation(self.first(x), side))


def plant(running, rng):
    """`right`, `unexplained`, `missed`, or what was wrongly said."""
    kind, size, at = rng.choice(["sample", "operation", "update"]), rng.choice([4, 16]), 26
    at += rng.randrange(20)
    operation, phase, op, value = OPERATIONS[rng.choice(list(OPERATIONS))]
    count, row = size * (at + 2), at * size + rng.randrange(size)
    x, side, y = torch.randn(count, 6), 1 + torch.rand(count, 1), torch.randn(count, 1)
    if kind == "sample":
        rng.choice([x, y])[row] = 10 ** rng.uniform(3.5, 6)
        phase, op = "input", ""
    elif kind == "operation":
        side[row] = value
    else:
        phase, op, row = "optimizer", "", None
    model = running.wrap(Net(operation, rng.choice([nn.ReLU, nn.GELU])), capsule_mb=0)
    optimizer = rng.choice([torch.optim.Adam, torch.optim.SGD])(model.parameters(), lr=1e-3)
    for step, batch in enumerate(DataLoader(TensorDataset(x, side, y), size)):
        if kind == "update" and step == at - 1:
            optimizer.param_groups[0]["lr"] = 10 ** rng.uniform(1, 2.5)
        optimizer.zero_grad()
        F.mse_loss(model(*batch[:2]), batch[2]).backward()
        if step == at:
            break
        optimizer.step()
    findings = running.findings()
    for file in running.folder.rglob("*.finding"):
        file.unlink()
    if not findings:
        return "missed"
    cause = findings[0].cause
    if [(each.kind, each.step) for each in findings] != [("gradient_spike", at)]:
        return f"{kind} at {at}: {[(each.kind, each.step) for each in findings]}"
    # An exponent ten times the usual is itself out of range.
    as_input = op == "exp" and cause.phase == "input" and "side" in findings[0].evidence.argument
    named = cause.phase == phase and op in cause.op and bool(op) == bool(cause.op)
    line = "optimizer.step()" if kind == "update" else "lambda"
    placed = not cause.site.file or line in source_of(cause.site)
    if (cause.phase and not (named or as_input)) or not placed or cause.rows not in ([], [row]):
        return f"{kind} {op}: {cause.phase} {cause.op} {cause.rows}"
    return "right" if cause.phase and (row is None or cause.rows) else "unexplained"


@pytest.mark.timeout(1800)
def test_planted_spikes_get_their_cause_and_never_a_wrong_one(solo):  # noqa: F811
    count, rng = int(os.environ.get("PLANTED_SPIKES", "60")), random.Random(0)
    outcomes = Counter(plant(solo, rng) for _ in range(count))
    print(dict(outcomes))
    assert outcomes.keys() <= {"right", "unexplained", "missed"}
    assert outcomes["right"] >= 0.9 * count
