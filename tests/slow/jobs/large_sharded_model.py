"""A transformer of 104 M parameters with a fault in step 2. Usage: large_sharded_model.py STACK

Each rank writes its peak resident memory, in KiB, before that step and after it.
"""

import json
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from agent.jobs import stacks

WIDTH, WORDS = 768, 24_576


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, 0.0, batch_first=True)
        self.floor = 1.0

    def forward(self, x):
        return self.layer(x + torch.sqrt(x - x.detach() + self.floor))  # the fault


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(12)))

    def forward(self, tokens):
        logits = F.linear(self.blocks(self.words(tokens)), self.words.weight) / WIDTH
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def fsdp2(net):
    from torch.distributed.fsdp import fully_shard

    for each in (*net.blocks, net):
        fully_shard(each, mesh=stacks.mesh_of((dist.get_world_size(),)))
    return stepper(net)


def fsdp1(net):
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    policy, cpu = wrap.ModuleWrapPolicy({Block}), torch.device("cpu")
    return stepper(FullyShardedDataParallel(net, auto_wrap_policy=policy, device_id=cpu))


def stepper(model):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step(tokens):
        model(tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def zero3(net):
    optimizer = torch.optim.AdamW(net.parameters(), 1e-5)
    buckets = {"reduce_bucket_size": 1 << 22, "stage3_prefetch_bucket_size": 1 << 22}
    engine = stacks.engine_of(
        net, optimizer, buckets | {"stage": 3, "stage3_max_reuse_distance": 0}
    )

    def step(tokens):
        engine.backward(engine(tokens))
        engine.step()

    return step


def peak():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


dist.init_process_group("gloo")
torch.manual_seed(0)
net = Net()
faulty, step = net.blocks[1], globals()[sys.argv[1]](net)
torch.manual_seed(dist.get_rank())
Path("/proc/self/clear_refs").write_text("5")  # Forget the peak from before it was sharded.
for _ in range(2):
    step(torch.randint(WORDS, (1, 64)))
before, faulty.floor = peak(), float(dist.get_rank() != 2)
step(torch.randint(WORDS, (1, 64)))
Path(f"peaks-{dist.get_rank()}.json").write_text(json.dumps([before, peak()]))
dist.destroy_process_group()
