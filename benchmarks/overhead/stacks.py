"""Each way to spread a model. They return the model to call, and its optimizer."""

import torch
import torch.distributed as dist
from torch import nn

RATE = 1e-5


def adamw(model):
    return model, torch.optim.AdamW(model.parameters(), lr=RATE)


def ddp(net):
    return adamw(nn.parallel.DistributedDataParallel(net))


def mesh_of(net):
    return dist.init_device_mesh(next(net.parameters()).device.type, (dist.get_world_size(),))


def fsdp2(net):
    from torch.distributed.fsdp import fully_shard

    mesh = mesh_of(net)
    for module in (*net.layers, net):
        fully_shard(module, mesh=mesh)
    return adamw(net)


def tensor(net):
    from torch.distributed.tensor import parallel

    plan = {
        "layers.*.linear1": parallel.ColwiseParallel(),
        "layers.*.linear2": parallel.RowwiseParallel(),
    }
    return adamw(parallel.parallelize_module(net, mesh_of(net), plan))


def deepspeed(net):
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
    engine, *_ = deepspeed.initialize(model=net, optimizer=adamw(net)[1], config=config)
    return engine, engine


STACKS = {"alone": adamw, "ddp": ddp, "fsdp2": fsdp2, "tensor": tensor, "deepspeed": deepspeed}
