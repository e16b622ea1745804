"""One small network, and each way to spread it over ranks, as a function that trains one step."""

import contextlib
import functools
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from gradaudit.hooks.route import ROUTE


def divide(h):
    return h / (h.detach() * 0)  # div


def overflow(h):
    return torch.exp(h + 200)  # exp


def logarithm(h):
    return torch.log(h - 200)  # log


def root(h):
    return h + torch.sqrt(h - h.detach())  # SqrtBackward0


def angle(h):
    return h + torch.acos(h - h.detach() + 1)  # AcosBackward0


FAULTS = {
    "div": divide,
    "exp": overflow,
    "log": logarithm,
    "SqrtBackward0": root,
    "AcosBackward0": angle,
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(4, 12)
        self.down = nn.Linear(12, 4)
        self.gain = nn.Parameter(torch.ones(4))
        self.fault = self.in_replay = ""

    def forward(self, x):
        if ROUTE.receiver.replaying and self.in_replay == "raises":
            raise ValueError
        while ROUTE.receiver.replaying and self.in_replay == "lingers":
            time.sleep(0.01)
        h = self.up(x)
        return x + self.gain * self.down(FAULTS.get(self.fault, torch.tanh)(h))


class Job(NamedTuple):
    step: Callable
    weights: Callable
    # This rank's blocks, by their paths.
    blocks: dict


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), Block(), Block(), nn.Linear(4, 1))


@functools.cache
def mesh_of(shape, names=None):
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def blocks_of(net):
    return {name: each for name, each in net.named_children() if isinstance(each, Block)}


def batch(step, replica):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(100 * step + replica))


def loss_of(model, x):
    return F.mse_loss(model(x).float(), x[:, :1].float())


def average(parameters):
    for each in parameters:
        dist.all_reduce(each.grad)
        each.grad /= dist.get_world_size()


@contextlib.contextmanager
def accumulating(model):
    set_sync = getattr(model, "set_requires_gradient_sync", lambda _: None)
    set_sync(False)
    with getattr(model, "no_sync", contextlib.nullcontext)():
        yield
    set_sync(True)


def plain_job(
    model, blocks, optimizer=None, reduce=lambda parameters: None, replica=None, scaler=None
):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    optimizer = optimizer or torch.optim.Adam(model.parameters())

    def step(number):
        optimizer.zero_grad()
        first, last = batch(number, dist.get_rank() if replica is None else replica).chunk(2)
        with accumulating(model):
            scaler.scale(loss_of(model, first)).backward()
        scaler.scale(loss_of(model, last)).backward()
        reduce(model.parameters())
        scaler.step(optimizer)
        scaler.update()

    return Job(step, model.parameters, blocks)


def by_hand():
    net = network()
    return plain_job(net, blocks_of(net), reduce=average)


def by_hand_in_hooks():
    net = network()
    for each in net.parameters():
        each.register_post_accumulate_grad_hook(lambda parameter: average([parameter]))
    return plain_job(net, blocks_of(net))


class Averaging(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            mean = torch.empty(dist.get_world_size(), *each.shape)
            dist.all_gather(list(mean), each.grad)
            each.sub_(mean.mean(0), alpha=0.01)


def by_hand_in_the_optimizer():
    net = network()
    return plain_job(net, blocks_of(net), Averaging(net.parameters(), {}))


def fsdp1(scaler=None, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    net = network()
    blocks, policy = blocks_of(net), wrap.ModuleWrapPolicy({Block})
    cpu = torch.device("cpu")
    model = FullyShardedDataParallel(net, auto_wrap_policy=policy, device_id=cpu, **options)
    return plain_job(model, blocks, scaler=scaler)


def fsdp1_original_parameters_in_bf16():
    from torch.distributed.fsdp import MixedPrecision

    return fsdp1(use_orig_params=True, mixed_precision=MixedPrecision(torch.bfloat16))


def fsdp1_with_a_scaler():
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    return fsdp1(scaler=ShardedGradScaler("cpu", init_scale=4.0))


def fsdp1_offloaded():
    from torch.distributed.fsdp import CPUOffload

    # It pins memory and waits for a stream, which a machine with no accelerator cannot do.
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.cpu.Stream.synchronize = torch.cpu.Event.synchronize = lambda _: None
    return fsdp1(cpu_offload=CPUOffload(offload_params=True))


def fsdp1_original_parameters():
    return fsdp1(use_orig_params=True)


def fsdp1_hybrid(**options):
    from torch.distributed.fsdp import ShardingStrategy

    grid = mesh_of((dist.get_world_size() // 2, 2), ("replica", "shard"))
    return fsdp1(sharding_strategy=ShardingStrategy.HYBRID_SHARD, device_mesh=grid, **options)


def fsdp1_hybrid_original_parameters_in_bf16():
    from torch.distributed.fsdp import MixedPrecision

    return fsdp1_hybrid(use_orig_params=True, mixed_precision=MixedPrecision(torch.bfloat16))


def fsdp1_unsharded():
    from torch.distributed.fsdp import ShardingStrategy

    return fsdp1(sharding_strategy=ShardingStrategy.NO_SHARD)


def fsdp2(mesh=None, **options):
    from torch.distributed.fsdp import fully_shard

    net, mesh = network(), mesh or mesh_of((dist.get_world_size(),))
    for each in (*blocks_of(net).values(), net):
        fully_shard(each, mesh=mesh, **options)
    return plain_job(net, blocks_of(net))


def fsdp2_hybrid():
    return fsdp2(mesh_of((dist.get_world_size() // 2, 2), ("replica", "shard")))


def fsdp2_offloaded_in_bf16():
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    return fsdp2(offload_policy=CPUOffloadPolicy(pin_memory=False), mp_policy=policy)


def engine_of(net, optimizer, sharding, **config):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Gloo needs no compiler.
    config |= {"train_micro_batch_size_per_gpu": 4, "zero_optimization": sharding}
    return deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0]


def zero(stage, dtype=torch.float32, offload=(), **config):
    sharding = {
        "stage": stage,
        "reduce_bucket_size": 1000,
        "allgather_bucket_size": 1000,
        "stage3_param_persistence_threshold": 0,
        **{f"offload_{each}": {"device": "cpu", "pin_memory": False} for each in offload},
    }
    net = network()
    optimizer = torch.optim.Adam(net.parameters())
    engine = engine_of(net, optimizer, sharding, gradient_accumulation_steps=2, **config)

    def step(number):
        for x in batch(number, dist.get_rank()).chunk(2):
            engine.backward(loss_of(engine, x.to(dtype)))
            engine.step()

    def own_part(parameter):
        """Without the padding, which some releases leave uninitialised."""
        if (part := getattr(parameter, "ds_tensor", None)) is None:
            return parameter
        return part[: max(0, parameter.ds_numel - dist.get_rank() * part.numel())]

    return Job(step, lambda: list(map(own_part, net.parameters())), blocks_of(net))


def zero0():
    return zero(0)


def zero1():
    return zero(1)


def zero1_in_bf16():
    return zero(1, torch.bfloat16, bf16={"enabled": True})


def zero2():
    return zero(2)


def zero2_in_fp16(**scaling):
    from deepspeed.accelerator import get_accelerator

    # It refuses a CPU without fp16 instructions, on which torch computes in fp16 all the same.
    get_accelerator().is_fp16_supported = lambda: True
    return zero(2, torch.half, fp16={"enabled": True} | (scaling or {"loss_scale": 128}))


def zero2_with_a_dynamic_scale():
    return zero2_in_fp16(initial_scale_power=7)


def zero3():
    return zero(3)


def zero3_in_bf16():
    return zero(3, torch.bfloat16, bf16={"enabled": True})


def zero3_offloaded_in_bf16():
    options = {"bf16": {"enabled": True}, "zero_force_ds_cpu_optimizer": False}
    return zero(3, torch.bfloat16, ("optimizer", "param"), **options)


def pipeline(kind, stages_of_a_rank=1):
    from torch.distributed import pipelining

    count, cpu = stages_of_a_rank * dist.get_world_size(), torch.device("cpu")
    torch.manual_seed(0)
    parts = [nn.ModuleDict({f"block{index}": Block()}) for index in range(count)]
    own = {i: nn.Sequential(OrderedDict(part)) for i, part in enumerate(parts)}
    own = dict(list(own.items())[dist.get_rank() :: dist.get_world_size()])
    stages = [pipelining.PipelineStage(part, index, count, cpu) for index, part in own.items()]
    given = stages if stages_of_a_rank > 1 else stages[0]
    schedule = getattr(pipelining, kind)(given, 4, loss_fn=F.mse_loss)
    parameters = [each for part in own.values() for each in part.parameters()]
    optimizer = torch.optim.Adam(parameters)

    def step(number):
        optimizer.zero_grad()
        x = batch(number, 0)
        schedule.step(*[x] * (0 in own), target=x.sign() if count - 1 in own else None)
        optimizer.step()

    blocks = {name: each for part in own.values() for name, each in blocks_of(part).items()}
    return Job(step, lambda: parameters, blocks)


def gpipe():
    return pipeline("ScheduleGPipe")


def one_forward_one_backward():
    return pipeline("Schedule1F1B")


def interleaved():
    return pipeline("ScheduleInterleaved1F1B", 2)


def zero_bubble():
    return pipeline("ScheduleInterleavedZeroBubble", 2)


def split_blocks(net, mesh, by_sequence=False):
    from torch.distributed.tensor import Shard, parallel

    into, out_of = ({f"{side}_layouts": Shard(0)} for side in ("input", "output"))
    for block in blocks_of(net).values():
        plan = {
            "up": parallel.ColwiseParallel(**into if by_sequence else {}),
            "down": parallel.RowwiseParallel(**out_of if by_sequence else {}),
        }
        parallel.parallelize_module(block, mesh, plan)


def tensor_parallel(by_sequence=False):
    net = network()
    split_blocks(net, mesh_of((dist.get_world_size(),)), by_sequence)
    optimizer = torch.optim.Adam(net.parameters(), foreach=False)
    return plain_job(net, blocks_of(net), optimizer, replica=None if by_sequence else 0)


def sequence_parallel():
    return tensor_parallel(by_sequence=True)


def fsdp2_with_tensor_parallelism():
    from torch.distributed.fsdp import fully_shard

    net, grid = network(), mesh_of((dist.get_world_size() // 2, 2), ("data", "tensor"))
    split_blocks(net, grid["tensor"])
    for each in (*blocks_of(net).values(), net):
        fully_shard(each, mesh=grid["data"])
    optimizer = torch.optim.Adam(net.parameters(), foreach=False)
    return plain_job(net, blocks_of(net), optimizer, replica=dist.get_rank() // 2)
