"""Trains in many DDP configurations and writes a digest of each one's final weights."""

import contextlib
import copy
import hashlib
import io
import json
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

dist.init_process_group("gloo")
RANK = dist.get_rank()


class Net(nn.Module):
    def __init__(self, sparse=False, unused=False, reentrant=None):
        super().__init__()
        self.table = nn.Embedding(20, 8, sparse=sparse)
        self.body = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.GELU())
        self.extra = nn.Linear(64, 64)
        self.head = nn.Linear(64, 8)
        self.unused, self.reentrant, self.forwards = unused, reentrant, 0

    def forward(self, tokens):
        self.forwards += 1
        hidden = self.body(self.table(tokens)) * (1 + 1 / self.forwards)
        if self.reentrant is not None:
            hidden = checkpoint(self.extra, hidden, use_reentrant=self.reentrant)
        elif not self.unused or (RANK + self.forwards) % 2:
            hidden = self.extra(hidden)
        return self.head(hidden).tanh().prod(1, keepdim=True) + self.head(hidden)


def own_hook(group, bucket):
    work = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0] / 3)


def power_sgd(model):
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)


def train(
    net=None,
    dtype=torch.float32,
    hook=None,
    hook_step=0,
    micro=1,
    sync_each=False,
    set_to_none=True,
    join=None,
    teacher=False,
    zero=False,
    copied=False,
    **ddp,
):
    torch.manual_seed(0)
    model = DistributedDataParallel(Net(**(net or {})).to(dtype), **{"bucket_cap_mb": 0.01} | ddp)
    if copied:
        torch.save(model, io.BytesIO())
        model = copy.deepcopy(model)
    frozen = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval().requires_grad_(False)
    if zero:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + RANK)
    with contextlib.nullcontext() if join is None else model.join(join):
        for step in range(4 if join is None else 2 + RANK):
            if hook and step == hook_step:
                hook(model)
            optimizer.zero_grad(set_to_none)
            for index in range(micro):
                last = sync_each or index == micro - 1
                with contextlib.nullcontext() if last else model.no_sync():
                    out = model(torch.randint(20, (12,)))
                    target = torch.randn(12, 8, dtype=dtype)
                    if teacher:
                        target = frozen(target[None])[0] + frozen.forward(target[None])[0]
                    (out - target).square().mean().backward()
            optimizer.step()
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        assert tensor.isfinite().all()
        digest.update(tensor.double().numpy().tobytes())
    return digest.hexdigest()


VIEWS = {"gradient_as_bucket_view": True}
UNUSED = {"net": {"unused": True}, "find_unused_parameters": True}
CONFIGURATIONS = {
    "default": {},
    "one bucket": {"bucket_cap_mb": 25},
    "unused": UNUSED,
    "static graph": {"static_graph": True},
    "no_sync": {"micro": 3},
    "views": VIEWS,
    "views, kept gradients": VIEWS | {"set_to_none": False},
    "views, no_sync": VIEWS | {"micro": 2},
    "views, kept gradients, no_sync": VIEWS | {"set_to_none": False, "micro": 2},
    "views, two synced backwards": VIEWS | {"micro": 2, "sync_each": True},
    "views, unused, kept gradients": VIEWS | UNUSED | {"set_to_none": False},
    "views, static graph": VIEWS | {"static_graph": True, "set_to_none": False},
    "sparse": {"net": {"sparse": True}},
    "join": {"join": True},
    "join, active ranks": {"join": False},
    "join, active ranks, views": VIEWS | {"join": False, "set_to_none": False},
    "bf16": {"dtype": torch.bfloat16},
    "fp16": {"dtype": torch.float16},
    "checkpoint": {"net": {"reentrant": False}},
    "reentrant checkpoint": {"net": {"reentrant": True}},
    "teacher": {"teacher": True},
    "zero": {"zero": True},
    "saved and copied": {"copied": True},
    "own hook": {"hook": lambda model: model.register_comm_hook(None, own_hook)},
    "late hook": {"hook": lambda model: model.register_comm_hook(None, own_hook), "hook_step": 2},
    "fp16 hook": {"hook": lambda m: m.register_comm_hook(None, default_hooks.fp16_compress_hook)},
    "builtin hook": {
        "hook": lambda m: m._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    },
    "power sgd": {"hook": power_sgd, "bucket_cap_mb": 25},
    "fused optimizer": {"hook": lambda m: m._register_fused_optim(torch.optim.SGD, lr=0.1)},
}
digests = {name: train(**options) for name, options in CONFIGURATIONS.items()}
groups = [dist.new_group([0, 2]), dist.new_group([1])]
digests["subgroups"] = train(process_group=groups[RANK % 2])
with open(f"{sys.argv[1]}-{RANK}.json", "w") as file:
    json.dump(digests, file)
dist.barrier()
dist.destroy_process_group()
