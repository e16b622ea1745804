"""Jobs that train badly or hang without a bad number. Usage: quiet.py SCENARIO [ARGUMENT]."""

import os
import signal
import sys
import threading
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from agent.findings import Around


def train(steps=6, before=lambda step: None, net=None, seed=None):
    torch.manual_seed(0)
    model = DistributedDataParallel(net or Around())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = torch.Generator().manual_seed(dist.get_rank() if seed is None else seed)
    torch.manual_seed(dist.get_rank())
    for step in range(steps):
        before(step)
        optimizer.zero_grad()
        model(torch.randn(6, 4, generator=data)).square().mean().backward()
        optimizer.step()


def until_released(name):
    Path(name).read_text()  # absent


def local_rank_for_global():
    train(net=nn.Sequential(nn.Dropout(), nn.Linear(4, 4)), seed=dist.get_rank() % 2)


def one_value_drifts():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(4, 1)
            self.rows = nn.Embedding(2_500_000, 4, sparse=True)

        def forward(self, x):
            return self.head(self.rows((x[:, 0].abs() * 10).long()))

    def plant(step):
        if (dist.get_rank(), step) == (2, 20):
            net.rows.weight.data[7777, 3] += 1e-3

    train(1020, plant, net := Table())


def late_three_times():
    """Rank 1 is late for a subgroup, for a `recv`, and for a collective that returns at once."""
    pair, value, rank = dist.new_group([1, 2]), torch.ones(3), dist.get_rank()

    def talk(step):
        if rank == 1 and step in (1, 2, 3):
            until_released(f"release-{step}")
        if step == 1 and rank:
            dist.all_reduce(value, group=pair)
        elif step == 2 and rank:
            dist.send(value, 2) if rank == 1 else dist.irecv(value, 1).wait()
        elif step == 3:
            # As under NCCL, the host blocks later, and in something that is no collective.
            done, work = threading.Event(), dist.all_reduce(value, async_op=True)
            while not work.is_completed():
                done.wait(0.01)
        if step in (1, 2):
            dist.barrier()

    train(before=talk)


def hangs(how):
    other, value, rank = dist.new_group(), torch.ones(3), dist.get_rank()

    def talk(step):
        if step == 3 and how == "groups" and rank == 1:
            dist.barrier(other)  # other group
        elif step == 3 and how == "transfers" and rank < 2:
            dist.recv(value, 1 - rank)

    train(before=talk)


def sizes_differ():
    def talk(step):
        if dist.get_rank() == 0:  # Transfers must not upset the count of collectives.
            dist.send(torch.ones(1), 2)
        elif dist.get_rank() == 2:
            dist.recv(torch.ones(1), 0)
        dist.all_reduce(torch.ones(3000 if (dist.get_rank(), step) == (1, 3) else 30))  # sizes

    train(before=talk)


def dies(how):
    def die(step):
        if (dist.get_rank(), step) == (1, 3) or (how == "all" and step == 3):
            if how == "signal":
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyError("a secret")  # raises

    train(before=die)


def late_at_start_up():
    if dist.get_rank() == 1:
        until_released("release")
    dist.new_group()
    train()


def late_for_the_first_call():
    """As under NCCL, a group's first call waits for all its ranks before anything is recorded."""

    class Connecting(TorchDispatchMode):
        connected = False

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "c10d" and not self.connected:
                self.connected = True
                store = dist.FileStore("connections", dist.get_world_size())
                store.set(str(dist.get_rank()), "here")
                store.wait([str(rank) for rank in range(dist.get_world_size())])
            return func(*args, **(kwargs or {}))

    if dist.get_rank() == 1:
        until_released("release")
    with Connecting():
        DistributedDataParallel(Around())
    train()


def gives_up():
    def talk(step):
        if (dist.get_rank(), step) == (1, 3):
            until_released("release")

    train(before=talk)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=int(os.environ.get("TIMEOUT", 90))))
    for scenario in sys.argv[1].split(","):
        globals()[scenario](*sys.argv[2:])
    dist.barrier()
    dist.destroy_process_group()
