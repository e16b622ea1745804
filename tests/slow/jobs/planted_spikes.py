"""Spikes planted at a random rank and step. Usage: SCRIPT SEED COUNT. Each rank writes outcomes."""

import contextlib
import functools
import json
import logging
import random
import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import gradaudit
from agent.findings import read_findings, source_of

# What a planted value does, and the phase, operation and value that it takes.
OPERATIONS = [
    (lambda h, s: h / s, "forward", "div", 1e-5),
    (lambda h, s: h * torch.exp(s), "forward", "exp", 11.0),
    (lambda h, s: h * s.rsqrt(), "forward", "rsqrt", 1e-10),
    (lambda h, s: h + torch.sqrt(h - h.detach() + s), "backward", "Sqrt", 1e-12),
    (lambda h, s: h + torch.log(h - h.detach() + s), "backward", "Log", 1e-6),
]
OPTIMIZERS = [torch.optim.Adam, functools.partial(torch.optim.SGD, momentum=0.9)]


class Net(nn.Module):
    def __init__(self, operation, activation):
        super().__init__()
        self.first, self.operation = nn.Linear(6, 16), operation
        self.rest = nn.Sequential(nn.Linear(16, 16), activation(), nn.Linear(16, 1))

    def forward(self, x, side):
        return self.rest(self.operation(self.first(x), side))


def plant_bad_update(optimizer, model, how, rate):
    if how == "rate":
        optimizer.param_groups[0]["lr"] = rate
    elif how == "new":
        return torch.optim.Adam(model.parameters(), lr=rate)
    else:
        saved = optimizer.state_dict()
        for state in saved["state"].values():
            state["exp_avg" if "exp_avg" in state else "momentum_buffer"] *= 1e6
        optimizer.load_state_dict(saved)
    return optimizer


def plant(rng, folder):
    """For this rank: `right`, `unexplained`, `missed`, or what was wrongly said."""
    kind, size = rng.choice(["sample", "operation", "update"]), rng.choice([4, 16])
    at, parts = 26 + rng.randrange(20), rng.choice([1, 1, 2])
    here = rng.randrange(dist.get_world_size()) == dist.get_rank() or kind == "update"
    operation, phase, op, value = rng.choice(OPERATIONS)
    count, row = size * parts * (at + 1), at * size * parts + rng.randrange(size * parts)
    torch.manual_seed(rng.randrange(1 << 30) + dist.get_rank())
    x, side, y = torch.randn(count, 6), 1 + torch.rand(count, 1), torch.randn(count, 1)
    criterion, column = F.mse_loss, side
    if kind == "sample":
        criterion, column = rng.choice([F.mse_loss, F.huber_loss]), rng.choice([x, y])
        phase, op, value = "input", "", 10 ** rng.uniform(3.5, 6)
    if kind == "update":
        phase, op, row = "optimizer", "", None
    elif here:
        column[row] = value
    how, rate = rng.choice(["rate", "new", "reloaded"]), 10 ** rng.uniform(1, 2.5)
    model = DistributedDataParallel(Net(operation, rng.choice([nn.ReLU, nn.GELU])))
    handle = gradaudit.attach(model, dir=folder, capsule_mb=0, deep_every=0)
    optimizer = rng.choice(OPTIMIZERS)(model.parameters(), lr=1e-3)
    for number, batch in enumerate(DataLoader(TensorDataset(x, side, y), size)):
        step, last = number // parts, number % parts == parts - 1
        with contextlib.nullcontext() if last else model.no_sync():
            criterion(model(*batch[:2]), batch[2]).backward()
        if last and step < at:
            if kind == "update" and step == at - 1:
                optimizer = plant_bad_update(optimizer, model, how, rate)
            optimizer.step()
            optimizer.zero_grad()
    handle.close()
    findings = [each for _, each in read_findings(folder)]
    shutil.rmtree(folder, ignore_errors=True)
    if not findings:
        return "missed" if here else "right"
    cause, said = findings[0].cause, [(each.kind, each.step) for each in findings]
    if not here or said != [("gradient_spike", at)]:
        return f"{kind} at {at}, here {here}: {said}"
    # An exponent ten times the usual is itself out of range.
    as_input = op == "exp" and cause.phase == "input" and "side" in findings[0].evidence.argument
    named = cause.phase == phase and op in cause.op and bool(op) == bool(cause.op)
    line = "optimizer.step()" if kind == "update" else "lambda"
    placed = not cause.site.file or line in source_of(cause.site)
    if (cause.phase and not (named or as_input)) or not placed or cause.rows not in ([], [row]):
        return f"{kind} {op}: {cause.phase} {cause.op} {cause.rows} {findings[0].evidence.notes}"
    return "right" if cause.phase and (row is None or cause.rows) else "unexplained"


if __name__ == "__main__":
    dist.init_process_group("gloo")
    logging.getLogger("gradaudit").setLevel(logging.ERROR)
    rank, seed, count = dist.get_rank(), int(sys.argv[1]), int(sys.argv[2])
    outcomes = [plant(random.Random(seed + n), Path(f"spool-{rank}")) for n in range(count)]
    Path(f"outcomes-{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()
