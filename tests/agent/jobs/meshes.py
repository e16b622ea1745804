"""More ways to spread the network of `stacks.py`: the variants of DDP, and combinations."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from agent.jobs.stacks import Job, batch, blocks_of, loss_of, network, plain_job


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
