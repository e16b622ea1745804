"""Ways to train that look like a quiet fault. Usage: recipes.py BACKEND [FAULT]."""

import copy
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from agent.jobs.stacks import engine_of

BACKEND = sys.argv[1]
STEPS = 20
DATA = torch.Generator()


def wrap(net, **options):
    if BACKEND == "fsdp2":
        return fully_shard(net, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    if BACKEND == "fsdp1":
        return FullyShardedDataParallel(net, device_id=torch.device("cpu"), use_orig_params=True)
    return DistributedDataParallel(net, **options) if BACKEND == "ddp" else net


def mlp(outputs=8):
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, outputs))


def data():
    return torch.randn(8, 8, generator=DATA)


def fit(model, optimizer, target=lambda x: x, after=lambda: None, clear=True, micro_batches=1):
    if BACKEND.startswith("zero"):
        fit_with_deepspeed(model, optimizer, target, micro_batches)
        return
    for _ in range(STEPS):
        for _ in range(micro_batches):
            x = data()
            F.mse_loss(model(x), target(x)).backward()
        optimizer.step()
        if clear:
            optimizer.zero_grad(set_to_none=micro_batches == 1)
        after()


def fit_with_deepspeed(net, optimizer, target, micro_batches):
    sharding = {"stage": int(BACKEND[-1]), "reduce_bucket_size": 999, "allgather_bucket_size": 998}
    engine = engine_of(net, optimizer, sharding, gradient_accumulation_steps=micro_batches)
    for _ in range(STEPS * micro_batches):
        x = data()
        engine.backward(F.mse_loss(engine(x), target(x)))
        engine.step()


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(8, 2, bias=False), nn.Linear(2, 16, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 4), nn.ModuleList(mlp() for _ in range(4))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        chosen = self.calls // 7
        return self.gate(x).softmax(1)[:, chosen, None] * self.experts[chosen](x)


def lora():
    net = mlp().requires_grad_(False)
    net[0] = Adapted(net[0])
    model = wrap(net)
    fit(model, torch.optim.AdamW(model.parameters()), micro_batches=2)


def ema_teacher():
    student = mlp()
    teacher = copy.deepcopy(student)
    model = wrap(student)

    @torch.no_grad()
    def follow():
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.lerp_(fast.full_tensor() if BACKEND == "fsdp2" else fast, 0.1)

    fit(model, torch.optim.Adam(model.parameters()), lambda x: teacher(x + 1), follow)


def experts():
    model = wrap(Experts(), find_unused_parameters=True)
    fit(model, torch.optim.Adam(model.parameters()))


def gan():
    """All ranks draw the same noise."""
    generator, critic = wrap(mlp()), wrap(mlp(1))
    make, judge = (torch.optim.Adam(each.parameters()) for each in (generator, critic))
    for _ in range(STEPS):
        fake = generator(torch.randn(8, 8))
        judge.zero_grad()
        F.softplus(-critic(data())).mean().backward()
        F.softplus(critic(fake.detach())).mean().backward()
        judge.step()
        make.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        make.step()


def sharded_optimizer():
    if BACKEND == "ddp":
        model = wrap(mlp())
        fit(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))


def stuck_parameter():
    net = mlp()
    optimizer = torch.optim.Adam(net.parameters())
    fit(wrap(net if BACKEND == "fsdp2" else copy.deepcopy(net)), optimizer)


def stale_gradient():
    model = wrap(mlp())
    fit(model, torch.optim.Adam(model.parameters()), clear=False)


def duplicate_data():
    DATA.manual_seed(0)
    model = wrap(mlp())
    fit(model, torch.optim.Adam(model.parameters()))


if __name__ == "__main__":
    if BACKEND != "single":
        dist.init_process_group("gloo")
        DATA.manual_seed(dist.get_rank())
    torch.manual_seed(0)
    healthy = ["lora", "ema_teacher", "experts", "gan", "sharded_optimizer"]
    for recipe in sys.argv[2:] or healthy:
        globals()[recipe]()
    if BACKEND != "single":
        dist.barrier()
        dist.destroy_process_group()
