"""Plants a fault at a random rank, step and operation in each part of the step outside the model.

Usage: step_plantings.py FIRST_SEED COUNT, on ranks or in one process. Each rank writes what was
planted and what was named.
"""

import json
import logging
import os
import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_gather, all_reduce
from torch.nn.parallel import DistributedDataParallel

import gradaudit
from agent.findings import read_findings, source_of
from gradaudit.guard import ERRORS
from gradaudit_protos.v1.ingest_pb2 import ROLE_ORIGIN

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
STEPS = 5


# Each is harmless while `gate` is 1, and gives a NaN or an Inf where it is 0.
def div(x, gate):
    return x * gate / gate  # div


def log(x, gate):
    return x + (x.abs() * gate + gate).log()  # log


def sqrt(x, gate):
    return x + (gate - 0.5).sqrt() * x.tanh()  # sqrt


def exp(x, gate):
    return x + torch.exp(x.tanh() + 999 * (1 - gate))  # exp


def in_place(x, gate):
    return (x * gate).div_(gate).mul_(0.5)  # div


def rsqrt(x, gate):
    return x * (x.square().mean() * gate + gate).rsqrt()  # rsqrt


def acos(x, gate):
    return x + torch.acos(2 - 1.5 * gate)  # acos


def through_a_buffer(x):
    buffer = torch.zeros(2, *x.shape)
    buffer[1] = x
    return buffer.sum(0)


def beside_a_discarded_nan(x):
    return x + (-x.detach().abs() - 1).sqrt().nan_to_num()


RISKY = [div, log, sqrt, exp, in_place, rsqrt, acos]
# What the script does with the value afterwards. None of it makes it finite again.
PASSING = [
    lambda x: x,
    lambda x: (x - x.mean()) / (x.std() + 1),
    lambda x: x.flip(0).clone().mul_(0.5),
    lambda x: torch.stack([x, x * 2]).mean(0),
    lambda x: x.double().float()[torch.arange(len(x))],
    through_a_buffer,
    beside_a_discarded_nan,
]


class Risk(nn.Module):
    """One risky operation among harmless ones. It fails when it is armed."""

    def __init__(self, rng):
        super().__init__()
        self.function, self.then = rng.choice(RISKY), rng.sample(PASSING, 2)
        self.gate = torch.ones(())

    def forward(self, x):
        return self.then[1](self.then[0](self.function(x, self.gate)))


class Normalised(torch.optim.Optimizer):
    def __init__(self, parameters, change):
        super().__init__(parameters, {})
        self.change = change

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            mean = self.state[parameter].setdefault("mean", torch.zeros_like(parameter))
            mean.lerp_(self.change(parameter.grad), 0.1)
            parameter.sub_(mean, alpha=0.01)


class Job:
    """A healthy loop. Each subclass puts the risk into one part of the step."""

    phase = "forward"

    def __init__(self, rng):
        self.risk, self.style = Risk(rng), rng.randrange(4)
        self.net = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
        self.model = DistributedDataParallel(self.net) if WORLD > 1 else self.net
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def step(self, x):
        self.update(self.model(x).square().mean())

    def update(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


class BeforeTheModel(Job):
    kept = torch.ones(5, 6)

    def step(self, x):
        if self.style == 0:  # Augmentation.
            super().step(self.risk.forward(x))
        elif self.style == 1:  # A frozen encoder.
            with torch.no_grad():
                features = self.risk(x)
            super().step(features)
        elif self.style == 2:  # Weights of the loss.
            weights = self.risk.forward(x)
            self.update((self.model(x) * weights).mean())
        else:  # A statistic for the next step.
            out = self.model(x + self.kept)
            self.kept = 0.9 * self.kept + 0.1 * self.risk.forward(out.detach())
            self.update(out.square().mean())


class Rollout(Job):
    def step(self, x):
        with torch.no_grad():
            for _ in range(2):
                scores = self.net(self.risk.forward(x))
                if self.style % 2:
                    torch.distributions.Normal(scores, 1.0, validate_args=True).sample()
                else:
                    torch.multinomial(scores.softmax(-1), 1)
        super().step(x)


class Collective(Job):
    def step(self, x):
        if self.style == 0:  # Statistics of the batch, shared before the model.
            x = self.risk.forward(x)
            mean = x.mean(0)
            dist.all_reduce(mean)
            super().step(x - mean / dist.get_world_size())
            return
        features = self.risk.forward(self.model(x))
        if self.style == 1:  # As in SyncBatchNorm.
            self.update((features - all_reduce(features.mean(0))).square().mean())
            return
        everyone = torch.cat(all_gather(features))
        scores = features @ everyone.T if self.style == 2 else -torch.cdist(features + 1, everyone)
        self.update(F.cross_entropy(scores, torch.arange(5) + 5 * RANK))


class AfterBackward(Job):
    phase = "after_backward"

    def __init__(self, rng):
        super().__init__(rng)
        if self.style == 0:
            self.optimizer.register_step_pre_hook(lambda *_: self.change())

    def change(self):
        for parameter in self.net.parameters():
            changed = self.risk.forward(parameter.grad)
            if self.style == 1:
                parameter.grad = changed
            else:
                (parameter.grad if self.style == 2 else parameter.grad.data).copy_(changed)

    def update(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        if self.style:
            self.change()
        self.optimizer.step()


class OwnOptimizer(Job):
    phase = "optimizer"

    def __init__(self, rng):
        super().__init__(rng)
        self.optimizer = Normalised(self.model.parameters(), self.risk.forward)


def plant(kind, seed, folder):
    rng = random.Random(f"{kind.__name__} {seed}")
    torch.manual_seed(seed)
    job = kind(rng)
    torch.manual_seed(seed * WORLD + RANK)
    rank, step = rng.randrange(WORLD), rng.randrange(STEPS - 1)
    with gradaudit.attach(job.model, dir=folder, deep_every=rng.choice([0, 1]), capsule_mb=0):
        for now in range(STEPS):
            if kind is Rollout and now == step and rank != RANK:
                break  # Its peer is about to crash.
            job.risk.gate = torch.tensor(float((RANK, now) != (rank, step)))
            try:
                job.step(torch.randn(5, 6))
            except (ValueError, RuntimeError) as error:
                assert kind is Rollout
                sys.last_value = error
                break
    sys.last_value = None
    return [[step, job.phase, job.risk.function.__name__, True]] if rank == RANK else []


def named(finding):
    cause = finding.cause
    if not cause.HasField("site"):
        return [finding.step, cause.phase, None, finding.summary, *finding.evidence.notes]
    op = source_of(cause.site).rpartition("# ")[2]
    return [finding.step, cause.phase, cause.site.function, op in cause.op]


if __name__ == "__main__":
    logging.getLogger("gradaudit").setLevel(logging.ERROR)
    if WORLD > 1:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    first, count = map(int, sys.argv[1:])
    results = {}
    for kind in (BeforeTheModel, Rollout, Collective, AfterBackward, OwnOptimizer):
        for seed in range(first, first + count):
            folder = Path(f"planting-{kind.__name__}-{seed}-{RANK}")
            planted = plant(kind, seed, folder)
            origins = [each for _, each in read_findings(folder) if each.role == ROLE_ORIGIN]
            results[f"{kind.__name__} {seed}"] = {
                "planted": planted,
                "named": list(map(named, origins)),
            }
    assert ERRORS.count == 0
    Path(f"step-plantings-{RANK}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
