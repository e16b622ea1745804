"""The faults other than a NaN, each in a run of its own. Usage: sharded_faults.py STACK...

Each rank writes its findings, for each stack and fault.
"""

import contextlib
import json
import os
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from agent.findings import read_findings, source_of
from agent.jobs import on_stacks, stacks
from gradaudit.guard import ERRORS
from gradaudit.startup import patches
from gradaudit.torch_internals.tensors import local_part

SPIKE = 30


def train(job, steps=3, left_out=None):
    for step in range(steps):
        if step != left_out:
            job.step(step)


def after_up(job, change):
    job.blocks["2"].up.register_forward_hook(lambda _module, _args, h: change(h))


def train_with_a_spike(job, plant, **options):
    def batch(step, rank, ordinary=stacks.batch):
        return plant(ordinary(step, rank)) if (step, rank) == (SPIKE, 1) else ordinary(step, rank)

    with mock.patch.object(stacks, "batch", batch):
        train(job, SPIKE + 2, **options)


def healthy(job):
    train(job, SPIKE)


def large_input(job):
    train_with_a_spike(job, lambda x: x * 40)


def skipped_spike(job):
    large_input(job)


def spike_left_out(job):
    train(job, SPIKE + 2, left_out=SPIKE)


def amplified(job):
    def normalize(h):
        spread = h.detach().std()
        return h + (h - h.detach()) / (h - h.mean(0)).detach().std() * spread  # amplifies

    after_up(job, normalize)
    train_with_a_spike(job, lambda x: x[:1] + x * 5e-3)


def conflict(job):
    def overwrite(h):
        gate = h.sigmoid()  # saves
        gate.mul_(2)  # writes
        return gate

    job.step(0)
    job.step(1)
    after_up(job, overwrite)
    with contextlib.suppress(RuntimeError):
        job.step(2)


def silent_write(job):
    def overwrite(h):
        gate = h.sigmoid()  # saves
        gate.data.mul_(2)  # writes
        return gate

    after_up(job, overwrite)
    train(job)


def cut(job):
    after_up(job, lambda h: h.detach())  # cuts
    train(job)


def stray_layer(job):
    after_up(job, lambda h: nn.Linear(12, 12, dtype=h.dtype)(h))  # builds
    train(job)


def poisoned_update(job):
    """Adam divides 0 by 0 for a weight that has had no gradient."""
    after_up(job, lambda h: h * 0)
    with mock.patch("torch.optim.adam.adam", without_epsilon):
        train(job)


def without_epsilon(*args, adam=torch.optim._functional.adam, **options):
    return adam(*args, **options | {"eps": 0.0})


FAULTS = [healthy, large_input, skipped_spike, spike_left_out, amplified, conflict]
FAULTS += [silent_write, cut, stray_layer, poisoned_update]


def run(stack, fault):
    folder = Path(f"{stack}-{fault.__name__}-{dist.get_rank()}")
    on_stacks.count_as_large(fault is not large_input)
    on_stacks.begin_afresh()
    os.environ["GRADAUDIT_DIR"] = str(folder)
    os.environ["GRADAUDIT_ON_SPIKE"] = "skip" if fault is skipped_spike else "report"
    patches.install(automatic=True)
    fault(job := getattr(stacks, stack)())
    patches.uninstall()
    dist.barrier()
    compared = fault in (skipped_spike, spike_left_out)
    return {
        "findings": [describe(each) for _, each in read_findings(folder)],
        "weights": [repr(local_part(each).tolist()) for each in job.weights()] if compared else [],
        "errors": ERRORS.count,
    }


def describe(finding):
    cause = finding.cause
    sites = (each for each in (cause.site, cause.saved_site) if each.source)
    return {
        "kind": finding.kind,
        "step": finding.step,
        "phase": cause.phase,
        "tensor": cause.tensor,
        "lines": [source_of(each).rpartition("# ")[2] for each in sites],
        "notes": list(finding.evidence.notes),
    }


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=90))
    results = {}
    for stack in sys.argv[1:]:
        results[stack] = {fault.__name__: run(stack, fault) for fault in FAULTS}
        Path(f"results-{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
