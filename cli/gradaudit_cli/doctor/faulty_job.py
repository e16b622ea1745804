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


def placement(accelerator: str | None, count: int, rank: int) -> tuple[str, str, dict[str, str]]:
    """Choose a rank's device and back end as a real job would, with the variables that it takes."""
    if accelerator and count > 1:
        return f"{accelerator}:{rank}", dist.get_default_backend_for_device(accelerator), {}
    if accelerator == "cuda" and dist.is_nccl_available():
        # NCCL refuses two ranks on one device, unless it takes them to be on different hosts.
        return "cuda:0", "nccl", {"NCCL_HOSTID": f"doctor-{rank}", "NCCL_SOCKET_IFNAME": "lo"}
    on_gloo = accelerator in dist.Backend.backend_capability["gloo"]
    return f"{accelerator}:0" if on_gloo else "cpu", "gloo", {}


def main() -> None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    kind = accelerator.type if accelerator else None
    name, backend, variables = placement(kind, count, int(os.environ["LOCAL_RANK"]))
    os.environ.update(variables)
    device = torch.device(name)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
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
