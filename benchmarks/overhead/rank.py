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
from models import MODELS, simulate
from torch.nn.parallel import DistributedDataParallel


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


def main(socket_path, model_name, precision, batch, variant, habit):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    net, (inputs, labels) = MODELS[model_name](int(batch))
    model = DistributedDataParallel(net) if dist.get_world_size() > 1 else net
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    watch_with(variant, model, optimizer)

    def step():
        if model_name == "simulator":
            simulate()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss = F.cross_entropy(model(inputs * torch.nan if "nan" in habit else inputs), labels)
        optimizer.zero_grad()
        if habit != "no-backward":
            loss.backward()
            if habit != "nan-skipped":
                optimizer.step()

    with Client(socket_path) as coordinator, contextlib.suppress(EOFError):
        while steps := coordinator.recv():
            dist.barrier()
            began = time.perf_counter()
            for _ in range(steps):
                step()
            coordinator.send(
                {
                    "seconds": (time.perf_counter() - began) / steps,
                    "rss_mb": psutil.Process().memory_info().rss / 2**20,
                    "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10,
                }
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
