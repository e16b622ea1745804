"""Small jobs whose faults, or whose handling, involve several ranks. Usage: ranks.py SCENARIO."""

import itertools
import json
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from agent.findings import Around, batch


def divide(h, x):
    return h * x / x.sum(1, keepdim=True)  # fault


def data(step, rank=1, at=2):
    return batch(step + 10 * dist.get_rank(), zero_at=at + 10 * rank)


def build(middle=divide, **options):
    torch.manual_seed(0)
    model = DistributedDataParallel(Around(middle), **options)
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)


def step_on(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def write_weights(model):
    weights = [each.tolist() for each in model.parameters()]
    Path(f"weights-{dist.get_rank()}.json").write_text(json.dumps(weights))


def one_bad_batch(steps=6):
    model, optimizer = build()
    with Path(f"starts-{dist.get_rank()}").open("a") as starts:
        starts.write("started\n")
    try:
        for step in range(steps):
            step_on(model, optimizer, data(step))
    finally:
        write_weights(model)


def skipped_by_hand():
    model, optimizer = build()
    for step in (0, 1, 3, 4, 5):
        step_on(model, optimizer, data(step))
    write_weights(model)


def long_after_the_fault():
    one_bad_batch(steps=2_000)


def peer_crashes_during_the_diagnosis():
    calls = []

    def middle(h, x):
        calls.append(1)
        if len(calls) == 4 and dist.get_rank() == 1:  # The replay: torchrun has seen a peer die.
            os.kill(os.getpid(), signal.SIGTERM)
        return divide(h, x)

    model, optimizer = build(middle)
    for step in range(6):
        step_on(model, optimizer, data(step))


def all_raise_on_the_mean_loss():
    model, _ = build()
    for step in range(6):
        loss = model(data(step)).sum()
        mean = loss.detach().clone()
        dist.all_reduce(mean)
        if not mean.isfinite():
            raise FloatingPointError
        loss.backward()


def spreads_through_a_collective():
    def middle(h, x):
        h = divide(h, x)
        total = h.detach().sum(0)
        dist.all_reduce(total)
        return h - total / 12

    model, optimizer = build(middle)
    for step in range(4):
        step_on(model, optimizer, data(step))


def sent_by_a_rank_with_no_samples():
    def centre(h, x):
        mean = h.detach().mean(0)  # no samples
        dist.all_reduce(mean)
        return h - mean

    model, optimizer = build(centre)
    for step in range(4):
        step_on(model, optimizer, batch(0)[: 0 if (step, dist.get_rank()) == (2, 1) else 6])


def after_a_join():
    model, _ = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)  # Momentum would differ, and drift.
    for epoch in range(2):
        with model.join():
            for step in range(2 + 2 * dist.get_rank()):
                step_on(model, optimizer, data(step, at=3 if epoch else -1))


def overflows_on_the_wire():
    model, optimizer = build(lambda h, x: h)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    for step in range(4):
        step_on(model, optimizer, data(step) * (1e4 if (dist.get_rank(), step) == (1, 2) else 1))


def one_parameter_drifts():
    model, optimizer = build(lambda h, x: h)
    for step in range(6):
        step_on(model, optimizer, data(step))
        if (dist.get_rank(), step) == (2, 3):
            model.module.last.weight.data.mul_(0.5)


def one_rank_is_stuck():
    model, optimizer = build(lambda h, x: h)
    for step in range(4):
        if (dist.get_rank(), step) == (1, 2):
            Path("release").read_text()  # stuck
        step_on(model, optimizer, data(step))


def loader_workers():
    model, optimizer = build()
    rows = torch.cat([data(step) for step in range(4)])
    for context in ("fork", "spawn"):
        for x in DataLoader(rows, 6, num_workers=1, multiprocessing_context=context):
            step_on(model, optimizer, x)


def spawned_rank(rank, path):
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    one_bad_batch()
    dist.destroy_process_group()


def unsupported():
    from torch.distributed.tensor import distribute_module, init_device_mesh

    net = distribute_module(torch.nn.Linear(2, 2), init_device_mesh("cpu", (1, 1)))
    optimizer = torch.optim.SGD(net.parameters())
    net(net.bias.detach()).sum().backward()
    optimizer.step()


def sharded(shape=(4,)):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.utils.checkpoint import checkpoint

    class Block(Around):
        def forward(self, h, x):
            return self.last(self.middle(self.first(h), x))

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Block(), Block(divide)])
            self.head = nn.Linear(4, 4)

        def forward(self, x):
            h = x
            for block in self.blocks:
                h = checkpoint(block, h, x, use_reentrant=False)
            return self.head(h)

    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replica", "shard")[-len(shape) :])
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    torch.manual_seed(0)
    model = Net()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters())
    try:
        for step in range(5):
            if step == 2 and os.environ.get("BY_HAND"):
                continue
            optimizer.zero_grad()
            for x, sync in ((data(step), False), (data(step + 50), True)):
                model.set_requires_gradient_sync(sync)
                model(x).float().square().mean().backward()
            optimizer.step()
    finally:
        shards = [each.to_local().tolist() for each in model.parameters()]
        Path(f"weights-{dist.get_rank()}.json").write_text(json.dumps(shards))


def sharded_with_a_broken_agent():
    """Rank 0 cannot read its measurement in the faulty step, and rank 2 loses its detector."""
    from gradaudit.detectors.nonfinite import NonFinite
    from gradaudit.measure.transfer import Transfer

    read, calls = Transfer.read, itertools.count()
    if dist.get_rank() == 0:
        Transfer.read = lambda self: 1 / 0 if next(calls) == 2 else read(self)
    if dist.get_rank() == 2:
        NonFinite.after_backward = lambda *_: 1 / 0
    sharded((3,))


def hybrid_sharded():
    sharded((2, 2))


if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(spawned_rank, (Path("store").absolute(),), nprocs=2)
    else:
        dist.init_process_group("gloo", timeout=timedelta(seconds=90))
        globals()[sys.argv[1]]()
        dist.barrier()
        dist.destroy_process_group()
