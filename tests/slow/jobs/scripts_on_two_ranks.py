"""Scripts as users write them. The Nth numbers its steps from 100 N on, and fails in its step 3."""

import gc

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel

import gradaudit


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8, bias=False), nn.Linear(8, 4, bias=False)

    def forward(self, x):
        return self.down(torch.log(self.up(x).square()))  # fault


def batches(faulty_rank):
    for step in range(6):
        gradaudit.set_step(100 * number + step)
        yield torch.randn(4, 4) * ((step, rank) != (3, faulty_rank))


class Sharded(torch.optim.Optimizer):
    """Each rank updates its slice of each weight, as the speedruns' optimizers do."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            own = weight[rank * len(weight) // 2 :][: len(weight) // 2]
            gradient = torch.empty_like(own)
            dist.reduce_scatter(gradient, list(weight.grad.chunk(2)))
            own.sub_(gradient / gradient.norm(), alpha=1e-3)
            dist.all_gather(list(weight.chunk(2)), own.clone())


def two_sharded_optimizers():
    model = Block()
    optimizers = [Sharded([each], {}) for each in model.parameters()]
    for x in batches(faulty_rank=1):
        model(x).square().mean().backward()
        for each in optimizers:
            each.step()
        model.zero_grad()


def stages_by_hand():
    """The first sends -inf, which looks like a mask to the second."""
    model = nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    for x in batches(faulty_rank=0):
        optimizer.zero_grad()
        received = torch.empty(4, 4)
        if rank == 0:
            sent = model(x).square().log()  # fault
            dist.send(sent.detach(), 1)
            dist.recv(received, 1)
            sent.backward(received)
        else:
            dist.recv(received, 0)
            model(received.requires_grad_()).square().mean().backward()
            dist.send(received.grad, 0)
        optimizer.step()


def reduced_in_fp16():
    model = nn.Linear(4, 1, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    for step, x in enumerate(batches(faulty_rank=None)):
        optimizer.zero_grad()
        model(x).sum().backward()
        narrow = (model.weight.grad.abs().sign() * (4e4 if step == 3 else 1)).half()
        dist.all_reduce(narrow)
        model.weight.grad.copy_(narrow)
        optimizer.step()


def on_a_mesh():
    model = nn.Sequential(Block())
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    parallel.parallelize_module(model[0], init_device_mesh("cpu", (2,)), plan)
    return model, torch.optim.Adam(model.parameters(), foreach=False)


def rows_normalized_on_a_mesh():
    """Rank 1 holds the row whose gradient is dropped."""
    model, optimizer = on_a_mesh()
    for step, x in enumerate(batches(faulty_rank=None)):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        gradient = model[0].up.weight.grad
        gradient.to_local()[0] *= (step, rank) != (3, 1)
        gradient.div_(gradient.abs().sum(1, keepdim=True))  # fault
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def loss_left_out_on_a_mesh():
    model, optimizer = on_a_mesh()
    for x in batches(faulty_rank=1):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        if torch.isfinite(loss):
            loss.backward()
            optimizer.step()


def traced_stages():
    model, split = nn.Sequential(Block(), Block()), {"1": pipelining.SplitPoint.BEGINNING}
    traced = pipelining.pipeline(model, (torch.randn(2, 4),), split_spec=split)
    stage = traced.build_stage(rank, torch.device("cpu"))
    schedule = pipelining.ScheduleGPipe(stage, 2, F.mse_loss)
    optimizer = torch.optim.Adam(stage.submod.parameters())
    for x in batches(faulty_rank=0):
        optimizer.zero_grad()
        schedule.step(*[x] * (rank == 0), target=x)
        optimizer.step()


dist.init_process_group("gloo")
rank = dist.get_rank()
SCRIPTS = [two_sharded_optimizers, stages_by_hand, reduced_in_fp16, loss_left_out_on_a_mesh]
# Once it has a pipeline, a process audits no model that has no wrapper.
SCRIPTS += [rows_normalized_on_a_mesh, traced_stages]
for number, script in enumerate(SCRIPTS):  # noqa: B007
    torch.manual_seed(0)
    script()
    gc.collect()
    dist.barrier()
dist.destroy_process_group()
