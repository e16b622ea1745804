"""Run many short trainings in one launch. Usage: on_stacks.py PLANTINGS STACK...

Each rank writes what it found and how its weights ended, for each stack and scenario.
"""

import json
import os
import random
import sys
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from agent.findings import read_findings, source_of
from agent.jobs import meshes, stacks
from gradaudit import TrainingStopped
from gradaudit.diagnose.replay import whole_weights
from gradaudit.guard import ERRORS
from gradaudit.hooks import live
from gradaudit.model import shards
from gradaudit.startup import patches
from gradaudit.startup.attachment import ATTACHMENT
from gradaudit.torch_internals.tensors import local_part
from gradaudit_protos.v1.ingest_pb2 import ROLE_ORIGIN

STEPS = 4
LIMITS = shards.MAX_WHOLE_BYTES, whole_weights._RECENT_BYTES


def train(job, planted, left_out, in_replay):
    for step in range(STEPS):
        for block in job.blocks.values():
            block.fault, block.in_replay = "", in_replay
        if planted and (planted["rank"], planted["step"]) == (dist.get_rank(), step):
            planted["module"] = sorted(job.blocks)[planted["block"] % len(job.blocks)]
            job.blocks[planted["module"]].fault = planted["op"]
        if step != left_out:
            job.step(step)


def count_as_large(large):
    """A large sharded model is replayed one weight at a time, and a small one whole."""
    shards.MAX_WHOLE_BYTES, whole_weights._RECENT_BYTES = (0, 0) if large else LIMITS


def begin_afresh():
    """As a new process does."""
    live._modules.clear()
    live._optimizers.clear()
    ATTACHMENT.__init__()
    ERRORS.count = 0


def run(
    stack, name, action=None, planted=None, left_out=None, in_replay="", seconds=60, large=True
):
    count_as_large(large)
    folder = Path(f"{stack}-{name}-{dist.get_rank()}")
    planted, stopped = dict(planted or {}), False
    begin_afresh()
    if action:
        os.environ["GRADAUDIT_DIR"], os.environ["GRADAUDIT_ON_NONFINITE"] = str(folder), action
        os.environ["GRADAUDIT_DIAGNOSE_SECONDS"] = str(seconds)
        patches.install(automatic=True)
    job = getattr(meshes if hasattr(meshes, stack) else stacks, stack)()
    try:
        train(job, planted, left_out, in_replay if dist.get_rank() == 1 else "")
    except TrainingStopped:
        stopped = True
    patches.uninstall()
    dist.barrier()
    findings = [each for _, each in read_findings(folder) if each.severity != "info"]
    return {
        "planted": planted if "module" in planted else None,
        "stopped": stopped,
        "weights": [repr(local_part(each).tolist()) for each in job.weights()],
        "rounds": [(each.model, each.round) for each in findings],
        "blamed": [describe(each) for each in findings if each.role == ROLE_ORIGIN],
        "notes": [note for each in findings for note in each.evidence.notes],
        "errors": ERRORS.count,
    }


def describe(finding):
    cause = finding.cause
    line = source_of(cause.site).rpartition("# ")[2] if cause.site.source else None
    return {"step": finding.step, "module": cause.module, "op": cause.op, "line": line}


def scenarios(stack, plantings):
    fault = {"rank": 1, "step": 2, "block": 1, "op": "log"}
    yield "plain", {}
    yield "healthy", {"action": "report"}
    yield "left out", {"left_out": 2}
    yield "skip", {"action": "skip", "planted": fault}
    yield "stop", {"action": "stop", "planted": fault, "large": False}
    yield "raises", {"action": "skip", "planted": fault, "in_replay": "raises"}
    yield "lingers", {"action": "skip", "planted": fault, "in_replay": "lingers", "seconds": 0.2}
    chance = random.Random(stack)
    for number in range(plantings):
        planted = {
            "rank": chance.randrange(dist.get_world_size()),
            "step": chance.randrange(STEPS),
            "block": chance.randrange(2),
            "op": chance.choice(sorted(stacks.FAULTS)),
        }
        yield (
            f"planting {number}",
            {"action": "report", "planted": planted, "large": number % 3 < 2},
        )


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=90))
    results = {}
    for stack in sys.argv[2:]:
        runs = scenarios(stack, int(sys.argv[1]))
        results[stack] = {name: run(stack, name, **how) for name, how in runs}
        Path(f"results-{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
