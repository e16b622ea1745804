"""Training loops that differ from the plain one. Usage: sharded_loops.py STACK

In step 2 of each, rank 1 divides 0 by 0 in the first block. Each rank writes its findings.
"""

import functools
import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from agent.findings import read_findings, source_of
from agent.jobs import on_stacks, stacks
from gradaudit.guard import ERRORS
from gradaudit.startup import patches

STACK = sys.argv[1]
CPU = torch.device("cpu")


def shard(net, **of_fsdp1):
    """Return the model, and what takes a loss through backward and the update."""
    trains = any(each.requires_grad for each in net.parameters())
    if STACK.startswith("zero"):
        sharding = {"stage": int(STACK[-1]), "stage3_param_persistence_threshold": 0}
        sharding |= {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        optimizer = torch.optim.Adam(net.parameters()) if trains else None
        engine = stacks.engine_of(net, optimizer, sharding if trains or "3" in STACK else {})
        return engine, lambda loss: (engine.backward(loss), engine.step())
    if STACK == "fsdp1":
        policy = ModuleWrapPolicy({stacks.Block})
        net = fsdp.FullyShardedDataParallel(net, auto_wrap_policy=policy, device_id=CPU, **of_fsdp1)
    else:
        for each in (net[1], net[2], net):
            fsdp.fully_shard(each, mesh=stacks.mesh_of((2,)))
    return net, functools.partial(update, torch.optim.Adam(net.parameters()))


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def batches(faulty):
    for step in range(4):
        faulty.fault = "div" if (step, dist.get_rank()) == (2, 1) else ""
        yield stacks.batch(step, dist.get_rank())


def checkpointed(net, faulty):
    for index in (1, 2):
        net[index] = checkpoint_wrapper.checkpoint_wrapper(net[index])
    model, learn = shard(net)
    for x in batches(faulty):
        learn(stacks.loss_of(model, x))


def skipped_by_the_script(net, faulty):
    model, learn = shard(net)
    for x in batches(faulty):
        loss = stacks.loss_of(model, x)
        bad = (~loss.isfinite()).float()
        dist.all_reduce(bad)
        if not bad.item():
            learn(loss)


def logged_before_backward(net, faulty):
    model, learn = shard(net)
    for x in batches(faulty):
        loss = stacks.loss_of(model, x)
        if dist.get_rank() == 1:
            loss.item()
        learn(loss)


def distil(net, faulty, teacher_first):
    teacher, _ = shard(net.requires_grad_(False))
    student, learn = shard(stacks.network())
    for x in batches(faulty):
        guess = None if teacher_first else student(x)
        with torch.no_grad():
            target = teacher(x + 1)
        learn(((student(x) if guess is None else guess) - target).square().mean())


def teacher_first(net, faulty):
    distil(net, faulty, teacher_first=True)


def teacher_last(net, faulty):
    distil(net, faulty, teacher_first=False)


def blocks_with_no_root(net, faulty):
    for index, layer in enumerate(net):
        if STACK == "fsdp1":
            net[index] = fsdp.FullyShardedDataParallel(layer, device_id=CPU)
        else:
            fsdp.fully_shard(layer, mesh=stacks.mesh_of((2,)))
    optimizer = torch.optim.Adam(net.parameters())
    for x in batches(faulty):
        update(optimizer, stacks.loss_of(net, x))


def unfrozen_later(net, faulty):
    net[:3].requires_grad_(False)
    model, learn = shard(net, use_orig_params=True)
    for x in batches(faulty):
        learn(stacks.loss_of(model, x))
        model.requires_grad_(True)


def loaded_after_a_trial(net, faulty):
    model, _ = shard(net)
    with torch.no_grad():
        model(stacks.batch(0, 0))
    model.reshard()
    model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
    optimizer = torch.optim.Adam(model.parameters())
    for x in batches(faulty):
        update(optimizer, stacks.loss_of(model, x))


def registered_method(net, faulty):
    model, learn = shard(net)
    fsdp.register_fsdp_forward_method(model, "forward")
    for x in batches(faulty):
        learn(stacks.loss_of(model.forward, x))


def engine_bypassed(net, faulty):
    _, learn = shard(net)
    for x in batches(faulty):
        learn(stacks.loss_of(net, x))


def resumed(net, faulty):
    engine, learn = shard(net)
    engine.global_steps = 100
    engine.save_checkpoint("checkpoint")
    engine.global_steps = 0
    engine.load_checkpoint("checkpoint")
    for x in batches(faulty):
        learn(stacks.loss_of(engine, x))


def loaded_nan(net, faulty):
    net[2].down.weight.data[3, 3] = torch.nan
    model, learn = shard(net)
    learn(stacks.loss_of(model, stacks.batch(0, dist.get_rank())))


LOOPS = [checkpointed, skipped_by_the_script, logged_before_backward]
LOOPS += [teacher_first, teacher_last, loaded_nan]
LOOPS += [engine_bypassed, resumed] if "zero" in STACK else [blocks_with_no_root, unfrozen_later]
LOOPS += [registered_method, loaded_after_a_trial] * (STACK == "fsdp2")


def run(loop):
    folder = Path(f"{loop.__name__}-{dist.get_rank()}")
    on_stacks.begin_afresh()
    os.environ |= {"GRADAUDIT_DIR": str(folder), "GRADAUDIT_DEEP_EVERY": "0"}
    patches.install(automatic=True)
    loop(net := stacks.network(), net[1])
    patches.uninstall()
    dist.barrier()
    assert ERRORS.count == 0
    findings = (each for _, each in read_findings(folder))
    return [describe(each) for each in findings if each.role == on_stacks.ROLE_ORIGIN]


def describe(finding):
    cause = finding.cause
    return {
        "steps": [finding.step, finding.global_step],
        "module": cause.module if cause.HasField("module") else None,
        "tensor": cause.tensor,
        "line": source_of(cause.site).rpartition("# ")[2] if cause.site.source else None,
    }


dist.init_process_group("gloo", timeout=timedelta(seconds=90))
on_stacks.count_as_large(True)
results = {loop.__name__: run(loop) for loop in LOOPS}
Path(f"results-{dist.get_rank()}.json").write_text(json.dumps(results))
dist.destroy_process_group()
