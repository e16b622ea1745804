"""Train one stack once for each fault. Usage: mesh_faults.py STACK FAULT...

Each training is a run of its own, named after its fault, which lies on rank 1 in `FAULTY_STEP`.
"""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from agent.jobs import meshes, stacks
from gradaudit import patches
from gradaudit.attachment import ATTACHMENT
from gradaudit.host import live
from gradaudit.torch_internals.distributed import default_store
from gradaudit.torch_internals.tensors import local_part

FAULTY_STEP = 22
ORDINARY_BATCH = stacks.batch


def amplify(h):
    return torch.tanh(h) + (h - h.detach()) * 1e4


def overwrite(h):
    h = torch.tanh(h)  # saved
    return h.mul_(2)  # written


def linger(h):
    while not Path("go on").exists():
        time.sleep(0.02)  # lingers
    return torch.tanh(h)


def outlier(step, replica):
    x = ORDINARY_BATCH(step, replica)
    if (step, replica) == (FAULTY_STEP, 0):
        x[5] *= 1e3
    return x


IN_A_BLOCK = {"nonfinite": "log", "spike": "amplify", "conflict": "overwrite", "stall": "linger"}
BATCHES = {"outlier": outlier, "duplicates": lambda step, _: ORDINARY_BATCH(step, 0)}


def train(stack, fault):
    stacks.batch = meshes.batch = BATCHES.get(fault, ORDINARY_BATCH)
    job = getattr(meshes if hasattr(meshes, stack) else stacks, stack)()
    block = job.blocks[max(job.blocks)]
    for step in range(FAULTY_STEP + 4):
        planted = (dist.get_rank(), step) == (1, FAULTY_STEP)
        block.fault = IN_A_BLOCK.get(fault, "") if planted else ""
        job.step(step)
        if planted and fault == "drift":
            local_part(block.gain).data.add_(1e-3)


def audit(stack, fault):
    """Each run begins as a new process does."""
    if dist.get_rank() == 0:
        default_store().delete_key("gradaudit/run")
    dist.barrier()
    live._modules.clear()
    live._optimizers.clear()
    ATTACHMENT.__init__()
    os.environ["GRADAUDIT_NAME"] = fault
    os.environ["GRADAUDIT_STALL_SECONDS"] = "2" if fault == "stall" else "300"
    patches.install(automatic=True)
    train(stack, fault)
    patches.uninstall()
    dist.barrier()


if __name__ == "__main__":
    stacks.FAULTS |= {each.__name__: each for each in (amplify, overwrite, linger)}
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for fault in sys.argv[2:]:
        audit(sys.argv[1], fault)
    dist.destroy_process_group()
