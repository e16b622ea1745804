"""One rank of one variant. It trains only when the coordinator gives it a turn."""

import contextlib
import json
import os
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


def start(workload):
    """Return the device. A model for GPUs is the only one that uses them."""
    device = torch.device("cpu")
    if workload.model == "gpt2" and torch.accelerator.is_available():
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
        device = torch.accelerator.current_accelerator()
    dist.init_process_group(dist.get_default_backend_for_device(device))
    torch.manual_seed(0)
    return device


def step_of(workload, variant, habit, device):
    net, batch = MODELS[workload.model](int(workload.batch))
    inputs, labels = (each.to(device) for each in batch)
    model, optimizer = STACKS[workload.stack](net.to(device))
    watch_with(variant, model, optimizer)
    call = torch.compile(model) if workload.mode == "compiled" else model
    backward = getattr(model, "backward", torch.Tensor.backward)
    chores = CHORES.get(workload.model, lambda: None)

    def step():
        chores()
        with torch.autocast(device.type, torch.bfloat16, enabled=workload.precision == "bf16"):
            loss = F.cross_entropy(call(inputs * torch.nan if "nan" in habit else inputs), labels)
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
    workload = Workload.named(name)
    device = start(workload)
    step, net = step_of(workload, variant, habit, device)
    on_cpu = device.type == "cpu"
    finish = (lambda: None) if on_cpu else torch.accelerator.synchronize
    # On an accelerator it would count the wait for the device's own work.
    own = OwnTime() if variant == "gradaudit" and on_cpu else None
    with Client(socket_path) as coordinator, contextlib.suppress(EOFError):
        while steps := coordinator.recv():
            dist.barrier()
            finish()
            began, own_before = time.perf_counter(), own.seconds if own else 0.0
            for _ in range(steps):
                step()
            finish()
            coordinator.send(
                {
                    "seconds": (time.perf_counter() - began) / steps,
                    "own": (own.seconds - own_before) / steps if own else 0.0,
                    "read": seconds_to_read(net) if variant == "plain" and on_cpu else 0.0,
                    "rss_mb": psutil.Process().memory_info().rss / 2**20,
                    "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10,
                }
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
