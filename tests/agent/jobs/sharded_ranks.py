"""Faults that only the auditor can see. Usage: sharded_ranks.py STACK...

Each stack trains a model of its own. Rank 1 writes to its weights in step 2, and is late for step 6
until that has been announced in `announced.txt`. An earlier stall would be a note on the drift.
"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from agent.jobs import stacks
from gradaudit.torch_internals.tensors import local_part

ANNOUNCED = Path("announced.txt")
ANNOUNCED.touch()
if any("zero" in each for each in sys.argv[1:]):
    import deepspeed  # noqa: F401  # It takes long enough to look like a stall.

dist.init_process_group("gloo")
for number, stack in enumerate(sys.argv[1:]):
    job = getattr(stacks, stack)()
    for step in range(8):
        late = (dist.get_rank(), step) == (1, 6)
        while late and ANNOUNCED.read_text().count('"rank_stall"') <= number:
            time.sleep(0.2)
        job.step(step)
        if (dist.get_rank(), step) == (1, 2):
            with torch.no_grad():
                for each in job.weights():
                    local_part(each).add_(0.01)
dist.barrier()
dist.destroy_process_group()
