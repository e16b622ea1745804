"""Train each stack once for each fault. Usage: mesh_faults.py FAULT,FAULT... STACK...

The Nth training numbers its steps from 100 N on. Its fault lies on rank 1, in `FAULTY_STEP`.
A stall lasts until it has been announced in `announced.txt`.
"""

import itertools
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import gradaudit
from agent.jobs import meshes, on_stacks, stacks
from gradaudit import patches
from gradaudit.torch_internals.tensors import local_part

FAULTY_STEP = 22
HEALTHY_STEPS = 40
ANNOUNCED = Path("announced.txt")
ORDINARY_BATCH = stacks.batch


class Faults:
    """What stands in for the activation of one block."""

    def __init__(self, fault):
        self.fault, self.due, self.announced = fault, False, ANNOUNCED.read_text()

    def __call__(self, h):
        if self.fault == "spike":
            return amplify(h)
        gate = torch.tanh(h)  # saves
        if self.due and self.fault == "conflict":
            gate.mul_(2)  # writes
        while self.due and self.fault == "stall" and not self._is_announced():  # lingers
            time.sleep(0.2)  # lingers
        return gate

    def _is_announced(self):
        return "rank_stall" in ANNOUNCED.read_text()[len(self.announced) :]


def amplify(h):
    """On rank 1, the gradient grows as two samples draw close."""
    gap = (h[0] - h[1]).detach().norm().clamp(max=1) ** (dist.get_rank() == 1)
    return torch.tanh(h) + (h - h.detach()) / gap  # amplifies


def batch_for(fault):
    def batch(step, replica):
        x = ORDINARY_BATCH(step, 0 if fault == "duplicates" else replica)
        if (fault, step) == ("spike", FAULTY_STEP):
            x[1::2] = x[::2] + 1e-4
        if (fault, step, replica) == ("outlier", FAULTY_STEP, 0):
            x[5] *= 1e3
        return x

    return batch


def train(first_step, stack, fault):
    stacks.batch = meshes.batch = batch_for(fault)
    job = getattr(meshes if hasattr(meshes, stack) else stacks, stack)()
    block = job.blocks[max(job.blocks)]
    block.fault, stacks.FAULTS[fault] = fault, Faults(fault)
    for step in range(HEALTHY_STEPS if fault == "healthy" else FAULTY_STEP + 4):
        gradaudit.set_step(first_step + step)
        due = stacks.FAULTS[fault].due = (dist.get_rank(), step) == (1, FAULTY_STEP)
        job.step(step)
        if due and fault == "drift":
            local_part(block.gain).data.add_(1e-3)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    ANNOUNCED.touch()
    trainings = itertools.product(sys.argv[2:], sys.argv[1].split(","))
    for number, (stack, fault) in enumerate(trainings):
        on_stacks.begin_afresh()
        os.environ["GRADAUDIT_STALL_SECONDS"] = "2" if fault == "stall" else "300"
        patches.install(automatic=True)
        train(100 * number, stack, fault)
        patches.uninstall()
        dist.barrier()
    dist.destroy_process_group()
