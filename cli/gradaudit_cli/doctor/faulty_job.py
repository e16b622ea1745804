"""The two-rank job that `gradaudit doctor` runs. It plants three faults, in three models.

The examination finds the guilty lines by their comments.
"""

import contextlib
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradaudit.torch_internals import missing_features


def prepare(device: torch.device) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).to(device))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def root_of_zero(device: torch.device) -> bool:
    """Rank 1 takes the square root of 0 at step 2. Return whether the weights stayed finite."""
    model, optimizer = prepare(device)
    for step in range(4):
        optimizer.zero_grad()
        weight = 0.0 if (dist.get_rank(), step) == (1, 2) else 1.0
        squares = model(torch.randn(8, 4, device=device)).square() * weight
        loss = squares.sqrt().mean()  # fault: nonfinite
        loss.backward()
        optimizer.step()
    return all(bool(parameter.isfinite().all()) for parameter in model.parameters())


def overwritten_batch(device: torch.device) -> None:
    model, optimizer = prepare(device)
    for _ in range(2):
        optimizer.zero_grad()
        batch = torch.randn(8, 4, device=device)
        loss = model(batch).square().mean()
        batch.data.mul_(2)  # fault: silent_mutation
        loss.backward()
        optimizer.step()


def write_in_place(device: torch.device) -> None:
    model, _ = prepare(device)
    scores = model(torch.randn(8, 4, device=device)).sigmoid()
    scores.mul_(2)  # fault: version_conflict
    with contextlib.suppress(RuntimeError):
        scores.sum().backward()


def main() -> None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    device = torch.device("cpu")
    if accelerator and count > 1:
        device = torch.device(accelerator.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
    elif accelerator and accelerator.type in dist.Backend.backend_capability["gloo"]:
        device = torch.device(accelerator.type, 0)
    # NCCL and its like refuse two ranks on one device.
    backend = dist.get_default_backend_for_device(device) if count > 1 else "gloo"
    name_of = getattr(torch.get_device_module(device), "get_device_name", str)
    dist.init_process_group(backend)
    torch.manual_seed(dist.get_rank())
    facts = {
        "torch": torch.__version__,
        "device": name_of(device),
        "backend": backend,
        "missing_features": missing_features(),
        "weights_finite": root_of_zero(device),
    }
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(facts))
    overwritten_batch(device)
    write_in_place(device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
