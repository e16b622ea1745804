"""Rank 0 crashes while rank 1, which has loader workers, replays its square root of zero."""

import multiprocessing
import os
import time
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from gradaudit.deadline import is_diagnosing


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 1)

    def forward(self, x, scale):
        if is_diagnosing() and not os.path.exists("crashed"):
            workers = [worker.sentinel for worker in multiprocessing.active_children()]
            with open("crashed", "w"), open("peer") as peer:
                os.kill(int(peer.read()), 9)
            wait(workers)  # torchrun has signalled this rank's group.
            while multiprocessing.active_children():
                time.sleep(0.01)
        return (self.linear(x).square().sum() * scale).sqrt()


dist.init_process_group("gloo")
if dist.get_rank() == 0:
    with open("peer", "w") as file:
        file.write(str(os.getpid()))
model = nn.parallel.DistributedDataParallel(Net())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, x in enumerate(DataLoader(torch.randn(64, 4), batch_size=4, num_workers=1)):
    optimizer.zero_grad()
    model(x, 0.0 if (step, dist.get_rank()) == (3, 1) else 1.0).backward()
    optimizer.step()
