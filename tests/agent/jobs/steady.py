"""Trains until the file `finish` appears, then 500 steps more, with a fault near the end."""

from pathlib import Path

import torch
import torch.distributed as dist

from agent.jobs.ranks import build, data, step_on

dist.init_process_group("gloo")
model, optimizer = build()
go_on = torch.ones(1)
step_on(model, optimizer, data(0))
while go_on:
    step_on(model, optimizer, data(0))
    go_on.fill_(not Path("finish").exists())
    dist.all_reduce(go_on, dist.ReduceOp.MIN)
for step in range(500):
    step_on(model, optimizer, data(step, at=490))
dist.destroy_process_group()
