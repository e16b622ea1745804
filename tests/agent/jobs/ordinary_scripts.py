"""Healthy scripts that touch what the agent patches or holds. Each prints its result."""

import contextlib
import gc
import importlib
import mmap
import resource
import sys
import weakref
from multiprocessing import shared_memory

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def build():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    return model, torch.optim.Adam(model.parameters())


def step(model, optimizer, x):
    loss = model(x / 255).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def profiled_with_stacks():
    # torch's tracer reads freed memory for a module that is first imported under it. The agent
    # sees to this one, and the plain run must not depend on luck.
    if "gradaudit" not in sys.modules:
        with contextlib.suppress(ImportError):
            importlib.import_module("torch.profiler._cupti_monitor")
    with torch.profiler.profile(with_stack=True, with_modules=True) as profile:
        model, optimizer = build()
        losses = [step(model, optimizer, torch.randn(4, 8)) for _ in range(3)]
    names = {event.name for event in profile.events()}
    return losses, "aten::addmm" in names


def batches_from_a_worker():
    _, hard = limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, hard))
    model, optimizer = build()
    loader = DataLoader(torch.randn(600, 8), batch_size=4, num_workers=1)
    losses = [step(model, optimizer, x) for x in loader]
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    return losses[-1]


def batches_in_memory_that_is_then_closed():
    model, optimizer = build()
    for _ in range(3):
        for memory in (mmap.mmap(-1, 128), shared_memory.SharedMemory(create=True, size=128)):
            x = torch.frombuffer(getattr(memory, "buf", memory), dtype=torch.float32)[:32]
            loss = step(model, optimizer, x.normal_().view(4, 8))
            del x
            memory.close()
            getattr(memory, "unlink", int)()
    return loss


def scripted_code():
    def save(x: torch.Tensor, path: str):
        torch.save(x, path)

    model, optimizer = build()
    step(model, optimizer, torch.randn(4, 8))
    torch.jit.script(save)
    attention = torch.jit.script(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval())
    teacher = torch.jit.freeze(torch.jit.script(nn.Linear(8, 1).eval()))
    for _ in range(3):
        x = attention(torch.randn(1, 4, 8))[0].detach()
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), teacher(x))).backward()
        optimizer.step()
    return loss.item()


def swapped_parameters():
    torch.__future__.set_swap_module_params_on_conversion(True)
    model, optimizer = build()
    for _ in range(3):
        loss = step(model, optimizer, torch.randn(4, 8))
        optimizer.zero_grad()
        model.double().float().load_state_dict(build()[0].state_dict())
    torch.__future__.set_swap_module_params_on_conversion(False)
    return loss


def deleted_model():
    model, optimizer = build()
    for _ in range(3):
        step(model, optimizer, torch.randn(4, 8))
    model(torch.randn(4, 8))
    tensors = [weakref.ref(each) for each in model.state_dict(keep_vars=True).values()]
    del model, optimizer
    gc.collect()
    return sum(each() is not None for each in tensors)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        print(name, globals()[name]())
