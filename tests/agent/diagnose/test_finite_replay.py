"""`not_reproduced` counts against a host, so it is given only when the replay is known to match."""

import itertools
import math

import pytest
import torch
from torch import nn

from agent.findings import Around, batch, source_of, train
from gradaudit.record import log, recorder, slots

ARMED = True
SETTINGS = {"calls": 0}


def test_a_fault_of_backward_that_fires_once_is_not_reproduced(either):
    calls = itertools.count()

    def middle(h, x):
        h.register_hook(lambda gradient: gradient * (math.nan if next(calls) == 2 else 1))
        return h

    train(either.wrap(Around(middle)))
    finding = either.only_finding()
    assert (finding.step, finding.verdict, finding.cause.ListFields()) == (2, "not_reproduced", [])


@pytest.mark.parametrize(("rows", "verdict"), [(1, "not_reproduced"), (6, "inconclusive")])
def test_a_fault_of_forward_needs_finite_values_that_match(either, rows, verdict):
    calls = itertools.count()

    def middle(h, x):
        return h * torch.where(torch.arange(6)[:, None] < rows * (next(calls) == 2), math.nan, 1)

    optimizer = torch.optim.SGD((model := either.wrap(Around(middle))).parameters(), lr=0.01)
    for step in range(3):
        optimizer.zero_grad()
        out = model(batch(step))
        out.sum().backward()
        optimizer.step()
    assert either.only_finding().verdict == verdict


def test_a_replay_whose_loss_differs_slightly_accuses_no_host(solo):
    calls = itertools.count()

    def middle(h, x):
        call = next(calls)
        h.register_hook(lambda gradient: gradient * (math.nan if call == 2 else 1))
        return h * (1 + call / 1000)

    train(solo.wrap(Around(middle)))
    finding = solo.only_finding()
    assert (finding.verdict, "loss differs" in finding.evidence.notes[0]) == ("inconclusive", True)


class Flagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.armed = True

    def forward(self, h, x):
        fires = self.armed and not x.all()
        self.armed &= not fires
        return h / (not fires)  # fault


class Counted(nn.Module):
    calls = 0

    def forward(self, h, x):
        Counted.calls += 1
        return h / (Counted.calls - 3)  # fault


def by_a_global(h, x):
    global ARMED
    fires = ARMED and not x.all()
    ARMED &= not fires
    return h / (not fires)  # fault


def by_a_dict(h, x):
    SETTINGS["calls"] += 1
    return h / (SETTINGS["calls"] - 3)  # fault


def by_a_closure():
    calls = 0

    def middle(h, x):
        nonlocal calls
        calls += 1
        return h / (calls - 3)  # fault

    return middle


@pytest.mark.parametrize(
    "make", [Flagged, Counted, lambda: by_a_global, lambda: by_a_dict, by_a_closure]
)
def test_state_that_the_forward_changes_is_rewound(solo, make):
    train(solo.wrap(Around(make())))
    finding = solo.only_finding()
    assert (finding.step, finding.verdict) == (2, "reproduced"), finding
    assert "# fault" in source_of(finding.cause.site)
    assert {Counted.calls, SETTINGS["calls"]} <= {0, 4}


def test_a_sharded_modules_counters_are_rewound(solo):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    class Net(Around):
        def forward(self, x):
            self.calls += 1
            return super().forward(x) / (self.calls - 3)  # fault

    (net := Net()).calls = 0
    train(solo.attach(fully_shard(net, mesh=init_device_mesh("cpu", (1,)))))
    finding = solo.only_finding()
    assert (finding.step, finding.verdict, finding.cause.op, net.calls) == (
        2,
        "reproduced",
        "div",
        4,
    )


def test_thousands_of_layers_and_of_terms_are_no_limit(solo):
    net = nn.Sequential(*(nn.PReLU() for _ in range(2100)))
    model = solo.wrap(net, capsule_mb=0, diagnose_seconds=200)
    (torch.stack([model(-batch(0)).sum()] * 2100) * 0).square().sum().sqrt().backward()  # fault
    assert "# fault" in source_of(solo.only_finding().cause.site)


class OfAList(Around):
    def forward(self, items):
        while not torch.is_tensor(items):
            items = items[0]
        return super().forward(items)


def too_many_items(model, x):
    return model([x] * 2049)


def too_deep(model, x):
    return model([[[[[[[x]]]]]]])


def too_many_operations(model, x):
    out = model(x)
    for _ in range(120):
        out = out * 1
    return out


def overwritten_since(model, x):
    offset = torch.ones(100, 1, 1)
    out = model(x) + offset
    with torch._C.DisableTorchFunction():
        offset.zero_()
    return out


@pytest.mark.parametrize(
    ("forward", "limit", "named"),
    [
        (too_many_items, None, "2,048 items"),
        (too_deep, None, "6 levels"),
        (too_many_operations, (recorder, "_MAX_OPERATIONS"), "100 operations"),
        (too_many_operations, (log, "_MAX_STEP_ENTRIES"), "100 calls"),
        (overwritten_since, (slots, "COPIED_BYTES"), "MB that are copied"),
    ],
)
def test_a_limit_that_cuts_the_record_short_is_named(solo, monkeypatch, forward, limit, named):
    if limit:
        monkeypatch.setattr(*limit, 100)
        monkeypatch.setattr(log, "_FIRST_SWEEP", (-1000, 0))
    model, calls = solo.wrap(OfAList()), itertools.count()
    model.module.last.weight.register_hook(lambda g: g * (math.nan if next(calls) == 0 else 1))
    forward(model, batch(0)).sum().backward()
    finding = solo.only_finding()
    assert (finding.verdict, named in " ".join(finding.evidence.notes)) == ("inconclusive", True), (
        finding
    )
