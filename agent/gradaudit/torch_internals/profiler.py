"""Keeping the agent's own Python code out of `torch.profiler`'s record of stacks.

That record points into the code that ran, and does not keep it alive. So the top level of a module
that the agent imports meanwhile would leave it reading freed memory.
"""

import contextlib
import ctypes
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")

is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled

# torch imports this under the profiler by itself. Whether its freed name can still be decoded then
# depends on what is allocated next, which the agent changes.
with contextlib.suppress(ImportError):
    importlib.import_module("torch.profiler._cupti_monitor")


def unprofiled(function: Callable[..., T], *args: Any) -> T:
    if sys.version_info < (3, 11) or sys.getprofile() is None:
        return function(*args)
    thread = ctypes.c_void_p(ctypes.PYFUNCTYPE(ctypes.c_void_p)(_of("Get"))())
    action = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
    suspend, resume = action(_of("EnterTracing")), action(_of("LeaveTracing"))
    suspend(thread)
    try:
        return function(*args)
    finally:
        resume(thread)


def _of(name: str) -> tuple[str, ctypes.PyDLL]:
    return f"PyThreadState_{name}", ctypes.pythonapi
