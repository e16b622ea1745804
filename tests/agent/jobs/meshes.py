"""More ways to spread the network of `stacks.py`: the variants of DDP, and combinations."""

from collections import OrderedDict

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from agent.jobs.stacks import (
    Block,
    Job,
    batch,
    blocks_of,
    loss_of,
    mesh_of,
    network,
    plain_job,
    split_blocks,
)


def replicated():
    from torch.distributed._composable import replicate

    net = replicate(network())
    return plain_job(net, blocks_of(net))


def with_python_reducer(net):
    import torch._dynamo

    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        return DistributedDataParallel(net)


def python_reducer():
    net = network()
    return plain_job(with_python_reducer(net), blocks_of(net))


def compiled_python_reducer():
    """As it is meant to be used: the reduction is part of a compiled backward."""
    import torch._dynamo

    net = network()
    model = torch.compile(with_python_reducer(net), backend="eager")
    optimizer = torch.optim.Adam(net.parameters())
    config = {"optimize_ddp": "python_reducer", "recompile_limit": 64}

    def step(number):
        optimizer.zero_grad()
        with torch._dynamo.config.patch(config):
            loss = loss_of(model, batch(number, dist.get_rank()))
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                loss.backward()
        optimizer.step()

    return Job(step, net.parameters, blocks_of(net))


def lightning_manual():
    """Lightning's own way of running `training_step` inside DDP, without a trainer's start-up."""
    from lightning.pytorch.overrides.distributed import prepare_for_backward
    from lightning.pytorch.strategies.ddp import _DDPForwardRedirection

    class Manual(nn.Sequential):
        automatic_optimization = False

        def training_step(self, x):
            optimizer.zero_grad()
            loss = loss_of(self, x)
            prepare_for_backward(model, loss)
            loss.backward()
            optimizer.step()

    net = Manual(*network())
    model, optimizer = DistributedDataParallel(net), torch.optim.Adam(net.parameters())

    def step(number):
        _DDPForwardRedirection()(model, net, "training_step", batch(number, dist.get_rank()))

    return Job(step, net.parameters, blocks_of(net))


def grid(*names):
    """Two ranks each way, and along the first as many as there are."""
    inner = [2] * (len(names) - 1)
    return mesh_of((dist.get_world_size() >> len(inner), *inner), names)


@torch.no_grad()
def average_over(mesh, parameters):
    for each in parameters:
        gradient = each.grad.to_local() if hasattr(each.grad, "to_local") else each.grad
        dist.all_reduce(gradient, group=mesh.get_group())
        gradient /= mesh.size()


def over_parts(by_hand):
    net, mesh = network(), grid("data", "tensor")
    split_blocks(net, mesh["tensor"])
    model = net if by_hand else DistributedDataParallel(net, device_mesh=mesh["data"])
    parameters = list(net.parameters())  # DDP's first forward takes them out of their modules.
    optimizer = torch.optim.Adam(parameters, foreach=False)

    def reduce(_):
        average_over(mesh["data"], parameters if by_hand else [])

    job = plain_job(model, blocks_of(net), optimizer, reduce, mesh.get_local_rank("data"))
    return job._replace(weights=lambda: parameters)


def ddp_over_parts():
    return over_parts(by_hand=False)


def by_hand_over_parts():
    return over_parts(by_hand=True)


def spread_stage(part, mesh):
    from torch.distributed.fsdp import fully_shard

    names = mesh.mesh_dim_names
    if "tensor" in names:
        split_blocks(part, mesh["tensor"])
    if sharding := tuple(each for each in ("hybrid", "fsdp2") if each in names):
        for each in (*blocks_of(part).values(), part):
            fully_shard(each, mesh=mesh[sharding])
    return DistributedDataParallel(part, device_mesh=mesh["ddp"]) if "ddp" in names else part


def stages_of(kind, *ways, stages_of_a_rank=1, spread=spread_stage):
    from torch.distributed import pipelining

    mesh, cpu = grid(*ways), torch.device("cpu")
    line = mesh["stage"]
    count = stages_of_a_rank * line.size()
    torch.manual_seed(0)
    parts = [nn.Sequential(OrderedDict({f"block{index}": Block()})) for index in range(count)]
    own = dict(list(enumerate(parts))[line.get_local_rank() :: line.size()])
    stages = [
        pipelining.PipelineStage(spread(part, mesh), index, count, cpu, group=line.get_group())
        for index, part in own.items()
    ]
    schedule = getattr(pipelining, kind)(stages if len(own) > 1 else stages[0], 4, F.mse_loss)
    parameters = [each for part in own.values() for each in part.parameters()]
    optimizer = torch.optim.Adam(parameters, foreach=False)
    data_ways = [each for each in ways if each not in ("stage", "tensor")]
    replica = sum(mesh.get_local_rank(way) << at for at, way in enumerate(reversed(data_ways)))

    def step(number):
        optimizer.zero_grad()
        x = batch(number, replica)
        schedule.step(*[x] * (0 in own), target=x.sign() if count - 1 in own else None)
        if "by hand" in ways:
            average_over(mesh["by hand"], parameters)
        optimizer.step()

    blocks = {name: each for part in own.values() for name, each in blocks_of(part).items()}
    return Job(step, lambda: parameters, blocks)


def ddp_in_stages():
    return stages_of("Schedule1F1B", "ddp", "stage")


def by_hand_over_stages():
    return stages_of("ScheduleGPipe", "by hand", "stage")


def fsdp2_in_stages():
    return stages_of("ScheduleInterleaved1F1B", "stage", "fsdp2", stages_of_a_rank=2)


def parts_in_stages():
    return stages_of("ScheduleGPipe", "stage", "tensor")


def fsdp2_and_parts_in_stages():
    return stages_of("Schedule1F1B", "stage", "fsdp2", "tensor")


def hybrid_in_stages():
    return stages_of("Schedule1F1B", "stage", "hybrid", "fsdp2")
