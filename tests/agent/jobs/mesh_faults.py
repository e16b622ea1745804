"""Train each stack through some faults. Usage: mesh_faults.py FAULT:STEP,FAULT:STEP... STACK...

Each training is an attempt of its own. An outlier is in the first replica's batch, and the
other faults lie on rank 1. A stall lasts until the auditor has stored it.
"""

import json
import subprocess
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from agent.jobs import meshes, on_stacks, stacks
from gradaudit.startup import patches
from gradaudit.torch_internals.tensors import local_part

FAULTS = {int(step): fault for fault, step in (x.split(":") for x in sys.argv[1].split(","))}
ORDINARY_BATCH = stacks.batch
# `--on-incident` would not tell of a stall that repeats one of an earlier attempt.
STALLS = [sys.executable, "-m", "gradaudit_cli", "incidents", "--kind", "rank_stall", "--json"]


class Activation:
    """On rank 1, its gradient grows as two samples draw close."""

    def __init__(self, earlier_stalls):
        self.due, self.stalls = None, earlier_stalls

    def __call__(self, h):
        gate = torch.tanh(h)  # saves
        if self.due == "conflict":
            gate.mul_(2)  # writes
        while self.due == "stall":
            if len(json.loads(subprocess.check_output(STALLS))) > self.stalls:  # lingers
                self.due = None
        gap = (h[0] - h[1]).detach().norm().clamp(max=1) ** (dist.get_rank() == 1)
        return gate + (h - h.detach()) / gap  # amplifies


def batch(step, replica):
    x = ORDINARY_BATCH(step, replica)
    if FAULTS.get(step) == "spike":
        x[1::2] = x[::2] + 1e-4
    if (FAULTS.get(step), replica) == ("outlier", 0):
        x[5] *= 1e3
    return x


def train(stack, earlier_stalls):
    job = getattr(meshes if hasattr(meshes, stack) else stacks, stack)()
    block = job.blocks[max(job.blocks)]
    block.fault = "own"
    activation = stacks.FAULTS["own"] = Activation(earlier_stalls)
    for step in range(max(FAULTS) + 2):
        activation.due = FAULTS.get(step) if dist.get_rank() == 1 else None
        job.step(step)
        if activation.due == "drift":
            local_part(block.gain).data.add_(1e-3)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    stacks.batch = meshes.batch = batch
    for number, stack in enumerate(sys.argv[2:]):
        on_stacks.begin_afresh()
        patches.install(automatic=True)
        train(stack, number)
        patches.uninstall()
        dist.barrier()
    dist.destroy_process_group()
