"""Step time on a GPU with the agent on and off, in turns within one process for each workload."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from workloads import WORKLOADS

import gradaudit

# The agent looks more closely at a model's first steps, which a long run pays for once.
SETTLING_STEPS, SETTLING_SECONDS = 70, 10


class Trainer:
    def __init__(self, workload, device):
        self._workload, self._device = workload, device
        with device:
            self._net, self._batch = workload.build(device.type == "cpu")
        if workload.stack != "alone":
            backend = dist.get_default_backend_for_device(device)
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        if workload.stack == "fsdp2":
            lists = (each for each in self._net.modules() if isinstance(each, nn.ModuleList))
            for part in (*next(lists), self._net):
                fully_shard(part)
        if workload.mode:
            self._net = torch.compile(self._net, mode=workload.mode)
        self._trained = [each for each in self._net.train().parameters() if each.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained, 1e-5, fused=True)
        self._scaler = torch.amp.GradScaler(device.type, enabled=workload.dtype == torch.half)

    def turn(self, seconds, folder=None):
        """Return the seconds of a step, and the peak of memory. With a `folder` it is audited."""
        # DDP's hook cannot be removed, so each turn has a new wrapper.
        is_ddp = self._workload.stack == "ddp"
        model = nn.parallel.DistributedDataParallel(self._net) if is_ddp else self._net
        with gradaudit.attach(model, dir=folder) if folder else contextlib.nullcontext():
            self._time(model, 4)
            first = self._time(model, 1)
            step = self._time(model, min(SETTLING_STEPS, round(SETTLING_SECONDS / first) + 1))
            on_gpu = self._device.type != "cpu"
            if on_gpu:
                torch.accelerator.reset_peak_memory_stats()
            step = self._time(model, round(seconds / step) + 2)
            return step, torch.accelerator.max_memory_allocated() if on_gpu else None

    def _time(self, model, steps):
        finish = torch.get_device_module(self._device).synchronize
        finish()
        began = time.perf_counter()
        for _ in range(steps):
            with torch.autocast(self._device.type, self._workload.dtype):
                loss = model(**self._batch).loss
            self._scaler.scale(loss).backward()
            self._scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(self._trained, 1.0)
            self._scaler.step(self._optimizer)
            self._scaler.update()
            self._optimizer.zero_grad()
        finish()
        return (time.perf_counter() - began) / steps


def measure(name, options):
    trainer = Trainer(WORKLOADS[name], torch.device(options.device))
    with tempfile.TemporaryDirectory() as folder:
        turns = [
            (trainer.turn(options.seconds), trainer.turn(options.seconds, folder))
            for _ in range(options.turns)
        ]
    ratios = [on[0] / off[0] for off, on in turns]
    (step, plain_peak), (_, peak) = turns[-1]
    print(
        f"{name:18} {1000 * step:7.1f} ms  time {statistics.median(ratios):.3f}"
        f" ({min(ratios):.3f} to {max(ratios):.3f})",
        f" memory {peak / plain_peak:.3f}" if peak else "",
    )
    if dist.is_initialized():
        dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each turn")
    parser.add_argument("--device", default="cuda", help="with cpu, tiny models try the benchmark")
    options = parser.parse_args()
    if options.device != "cpu" and not torch.accelerator.is_available():
        parser.error("torch finds no GPU")
    if len(options.only) == 1:
        return measure(options.only[0], options)
    again = [sys.executable, *sys.argv, "--only"]
    return max(abs(subprocess.call([*again, name])) for name in options.only)


if __name__ == "__main__":
    sys.exit(main())
