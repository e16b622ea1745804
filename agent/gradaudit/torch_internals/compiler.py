"""`torch.compile` and TorchScript."""

import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

_torch: Any = torch
_C: Any = torch._C
_TRACED_LINE = re.compile(r'File "(.+)", line (\d+), in (\S+)')


def keep_scriptable(
    wrapper: Callable[..., Any], original: Callable[..., Any]
) -> Callable[[], object]:
    """Have TorchScript take a wrapper for its original. Return what undoes that.

    It knows a built-in function by an id, which a later function may get. It compiles any other
    from its source, with the globals of the object that it was given.
    """
    builtins = _torch.jit._builtins
    if (op := builtins._find_builtin(original)) is None:
        vars(wrapper)["__prepare_scriptable__"] = lambda: original
    else:
        builtins._register_builtin(wrapper, op)
    return lambda: builtins._get_builtin_table().pop(id(wrapper), None)


def traced_lines(frame: FrameType) -> list[tuple[str, int, str]]:
    """Innermost first, the lines behind the node that this frame of FX's interpreter runs."""
    if frame.f_code.co_name != "run_node" or frame.f_globals["__name__"] != "torch.fx.interpreter":
        return []
    node = frame.f_locals["n"]
    text = "" if node.op == "call_module" else node.meta.get("stack_trace") or ""
    return [(file, int(line), name) for file, line, name in reversed(_TRACED_LINE.findall(text))]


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
    return "_orig_mod" in vars(module).get("_modules", ()) or module._compiled_call_impl is not None
