"""Plain DDP. The last rank takes the square root of 0 at step 3.

With GATES, each rank pauses before the fault and before it exits, until a file appears.
With CRASH_FIRST, Slurm's first attempt fails before the fault. With SCALED, it uses a GradScaler.
"""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def gate(name: str) -> None:
    if "GATES" in os.environ:
        print(f"waiting for {name}", flush=True)
        while not Path(os.environ["GATES"], name).exists():
            time.sleep(0.05)


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = DistributedDataParallel(nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu", enabled="SCALED" in os.environ)
for step in range(6):
    if step == 3:
        if "CRASH_FIRST" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
            raise SystemExit("the first attempt fails")
        gate("fault")
    optimizer.zero_grad()
    weight = 0.0 if (step, dist.get_rank()) == (3, dist.get_world_size() - 1) else 1.0
    loss = (model(torch.randn(8, 4)).square() * weight).sqrt().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
gate("exit")
dist.destroy_process_group()
