"""Train with a custom Function in each block, under `check`. Usage: checked_stacks.py STACK...

With `--one STACK` it trains that one for ever, for `gradaudit check` to end.
"""

import itertools
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from agent.findings import read_findings
from agent.jobs import on_stacks, stacks
from gradaudit.guard import ERRORS
from gradaudit.startup import patches
from gradaudit.torch_internals.tensors import local_part


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, power):
        ctx.save_for_backward(y := x.tanh())
        ctx.power = power
        return y

    @staticmethod
    def backward(ctx, upstream):
        return upstream * (1 - ctx.saved_tensors[0] ** ctx.power), None


stacks.FAULTS |= {"right": lambda h: Tanh.apply(h, 2), "wrong": lambda h: Tanh.apply(h, 1)}


def run(stack, function, checked):
    folder = Path(f"{stack}-{function}-{checked}-{dist.get_rank()}")
    on_stacks.begin_afresh()
    if checked:
        os.environ.update(GRADAUDIT_DIR=str(folder), GRADAUDIT_CHECK="1", GRADAUDIT_DEEP_EVERY="3")
        patches.install(automatic=True)
    job = getattr(stacks, stack)()
    for block in job.blocks.values():
        block.fault = function
    for step in range(7):
        job.step(step)
    patches.uninstall()
    dist.barrier()
    alarms = [each for _, each in read_findings(folder) if each.severity != "info"]
    return {
        "weights": [repr(local_part(each).tolist()) for each in job.weights()],
        "alarms": [[each.kind, each.cause.op, list(each.evidence.parameters)] for each in alarms],
        "errors": ERRORS.count,
    }


dist.init_process_group("gloo")
if sys.argv[1] == "--one":
    job = getattr(stacks, sys.argv[2])()
    for step in itertools.count():
        Path(f"step-{dist.get_rank()}").write_text(str(step))
        job.step(step)
ways = {"plain": ("right", False), "right": ("right", True), "wrong": ("wrong", True)}
results = {stack: {name: run(stack, *how) for name, how in ways.items()} for stack in sys.argv[1:]}
Path(f"results-{dist.get_rank()}.json").write_text(json.dumps(results))
dist.destroy_process_group()
