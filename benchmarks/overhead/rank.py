"""One rank of one variant. It trains only when the coordinator gives it a turn."""

import contextlib
import json
import resource
import sys
import time
from multiprocessing.connection import Client
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import CHORES, MODELS
from own_time import OwnTime
from stacks import STACKS
from workloads import Workload


def watch_with(variant, model, optimizer):
    if variant == "detect_anomaly":
        torch.autograd.set_detect_anomaly(True)
    elif variant == "isfinite_hooks":
        for parameter in model.parameters():
            parameter.register_hook(check_finite)
    elif variant == "msprobe":
        from msprobe.pytorch import TrainerMon

        config = Path(f"msprobe-{dist.get_rank()}.json")
        settings = {"targets": {}, "wg_distribution": True, "ops": ["nans"], "format": "csv"}
        config.write_text(json.dumps(settings))
        config.chmod(0o640)
        TrainerMon(str(config), params_have_main_grad=False).set_monitor(model, optimizer)


def check_finite(gradient):
    if not torch.isfinite(gradient).all():
        raise FloatingPointError


def step_of(workload, variant, habit):
    net, (inputs, labels) = MODELS[workload.model](int(workload.batch))
    model, optimizer = STACKS[workload.stack](net)
    watch_with(variant, model, optimizer)
    backward = getattr(model, "backward", torch.Tensor.backward)
    chores = CHORES.get(workload.model, lambda: None)

    def step():
        chores()
        with torch.autocast("cpu", torch.bfloat16, enabled=workload.precision == "bf16"):
            loss = F.cross_entropy(model(inputs * torch.nan if "nan" in habit else inputs), labels)
        optimizer.zero_grad()
        if habit != "no-backward":
            backward(loss)
            if habit != "nan-skipped":
                optimizer.step()

    return step, net


def seconds_to_read(net):
    """One pass over the gradients that the last step has left."""
    gradients = [p.grad for p in net.parameters() if type(p.grad) is torch.Tensor]
    began = time.perf_counter()
    for each in gradients:
        each.sum()
    return time.perf_counter() - began


def main(socket_path, name, variant, habit):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    step, net = step_of(Workload.named(name), variant, habit)
    own = OwnTime() if variant == "gradaudit" else None
    with Client(socket_path) as coordinator, contextlib.suppress(EOFError):
        while steps := coordinator.recv():
            dist.barrier()
            began, own_before = time.perf_counter(), own.seconds if own else 0.0
            for _ in range(steps):
                step()
            coordinator.send(
                {
                    "seconds": (time.perf_counter() - began) / steps,
                    "own": (own.seconds - own_before) / steps if own else 0.0,
                    "read": seconds_to_read(net) if variant == "plain" else 0.0,
                    "rss_mb": psutil.Process().memory_info().rss / 2**20,
                    "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10,
                }
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
