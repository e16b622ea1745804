"""Plants a fault at a random rank, step and op of each of many random models.

Usage: plantings.py FIRST_SEED COUNT. Each rank writes what was planted and what was named.
"""

import json
import logging
import math
import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import gradaudit
from agent.findings import read_findings, source_of
from gradaudit.guard import ERRORS
from gradaudit_protos.v1.ingest_pb2 import ROLE_ORIGIN


# Each is harmless while `gate` is all ones, and fails for a sample whose gate is 0.
def sqrt(h, gate):
    return h + ((h.square() + 1) * gate).sqrt()  # backward sqrt


def log(h, gate):
    return h + ((h.square() + 1) * gate).log()  # forward log


def div(h, gate):
    return h * gate / gate  # forward div


def acos(h, gate):
    return h + torch.acos(1 - gate * (0.5 + 0.4 * h.tanh()))  # backward acos


def exp(h, gate):
    return h + torch.exp(h.tanh() + 999 * (1 - gate))  # forward exp


def softmax(h, gate):
    return h + (h + torch.where(gate == 0, -math.inf, 0.0)).softmax(-1)  # forward softmax


def power(h, gate):
    return h + ((h.square() + 1) * gate).pow(0.3)  # backward pow


def where(h, gate):
    return h + torch.where(gate > 0, ((h.square() + 1) * gate).log(), 0.0)  # backward log


def discarded(h, gate):
    wide = torch.cat([h, torch.full_like(h, -1.0).sqrt()], 1)
    return wide[:, : h.size(1)] + torch.where(gate > 9, -math.inf, 0.0)


RISKY = [sqrt, log, div, acos, exp, softmax, power, where]
LAYERS = [
    lambda: nn.Linear(6, 6),
    lambda: nn.LayerNorm(6),
    lambda: nn.BatchNorm1d(6),
    lambda: nn.Dropout(0.2),
    nn.GELU,
    nn.Softplus,
]


class Block(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 6), *(make() for make in rng.sample(LAYERS, 2)))
        self.risk = rng.choice(RISKY)
        self.distracts = rng.random() < 0.3

    def forward(self, h, gate):
        h = self.layers(h)
        return self.risk(discarded(h, gate) if self.distracts else h, gate)


class Net(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.stem = nn.Linear(6, 6)
        self.blocks = nn.ModuleList(Block(rng) for _ in range(rng.randint(1, 4)))
        self.styles = [rng.choice(["call", "forward", True, False]) for _ in self.blocks]
        self.head = nn.Linear(6, 6)

    def forward(self, x, gates):
        h = self.stem(x)
        for block, style, gate in zip(self.blocks, self.styles, gates, strict=False):
            if isinstance(style, bool):
                h = checkpoint(block, h, gate, use_reentrant=style)
            else:
                h = (block if style == "call" else block.forward)(h, gate)
        return self.head(h)


def plant(seed, folder):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    net, in_loss = Net(rng), rng.choice(RISKY)
    rank, step = rng.randrange(dist.get_world_size()), rng.randrange(4)
    place, micro_batches = rng.randrange(len(net.blocks) + 1), rng.randint(1, 2)
    model = DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters())
    with gradaudit.attach(model, dir=folder, deep_every=rng.choice([0, 1]), capsule_mb=0):
        for now in range(5):
            optimizer.zero_grad()
            for micro in range(micro_batches):
                gates = torch.ones(len(net.blocks) + 1, 5, 1)
                if (dist.get_rank(), now, micro) == (rank, step, 0):
                    gates[place, 2] = 0
                model.require_backward_grad_sync = micro == micro_batches - 1
                out = in_loss(model(torch.randn(5, 6), gates), gates[-1])
                F.mse_loss(out, torch.randn(5, 6)).backward()
            optimizer.step()
    inside = place < len(net.blocks)
    risk = net.blocks[place].risk if inside else in_loss
    planted = [step, f"blocks.{place}" if inside else None, risk.__name__, True]
    return [planted] if dist.get_rank() == rank else []


def named(finding):
    cause = finding.cause
    if not cause.HasField("site"):
        return [finding.step, None, None, False]
    phase, op = source_of(cause.site).rpartition("# ")[2].partition(" ")[::2]
    agrees = phase == cause.phase and op in cause.op.lower()
    return [finding.step, cause.module or None, cause.site.function, agrees]


logging.getLogger("gradaudit").setLevel(logging.ERROR)
dist.init_process_group("gloo")
first, count = map(int, sys.argv[1:])
results = {}
for seed in range(first, first + count):
    folder = Path(f"planting-{seed}-{dist.get_rank()}")
    planted = plant(seed, folder)
    origins = [each for _, each in read_findings(folder) if each.role == ROLE_ORIGIN]
    results[seed] = {"planted": planted, "named": list(map(named, origins))}
assert ERRORS.count == 0
Path(f"plantings-{dist.get_rank()}.json").write_text(json.dumps(results))
dist.destroy_process_group()
