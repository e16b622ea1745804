"""`torch.compile` and TorchScript."""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import nn

_torch: Any = torch
_C: Any = torch._C


def keep_scriptable(function: Callable[..., Any], op: str) -> None:
    _torch.jit._builtins._register_builtin(function, op)


def never_compile(function: Callable[..., Any], *, nor_callees: bool) -> None:
    """Keep Dynamo from compiling this frame. Importing Dynamo early can hang a job at exit."""
    frames = _C._dynamo.eval_frame
    callees = frames._FrameAction.SKIP if nor_callees else frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, callees)
    frames.set_code_exec_strategy(function.__code__, strategy)


def compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def has_compiled() -> bool:
    return compiler_loaded() and bool(_torch._dynamo.utils.counters["stats"]["unique_graphs"])


def no_compiled_autograd() -> Any:
    """A compiled backward has no nodes, by which an operation finds its line."""
    from torch._dynamo import compiled_autograd

    return compiled_autograd._disable()


def is_compiler_frame(code: CodeType) -> bool:
    return code.co_name == "compile_wrapper"


def compiled_inside(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped in this one."""
    children = vars(module).get("_modules", ())  # TorchScript's table is no dict.
    return module._modules["_orig_mod"] if "_orig_mod" in children else None


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None
