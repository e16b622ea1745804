"""Function modes, and the states in which tensors are not what they seem."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch

_C: Any = torch._C
# That of this build of torch. Asking for it starts no device.
_ACCELERATOR: Any = torch.get_device_module(torch.accelerator.current_accelerator() or "cpu")
_IS_CAPTURING = getattr(_ACCELERATOR, "is_current_stream_capturing", None)


def set_function_mode(mode: TorchFunctionMode, on: bool) -> None:
    """Put `mode` under the script's modes, or take it out, so that theirs unwind as before."""
    count = _C._len_torch_function_stack()
    if on and not count:
        _C._push_on_torch_function_stack(mode)
        return
    if count == 1 and not on and _C._get_function_stack_at(0) is mode:
        _C._pop_torch_function_stack()
        return
    stack = [_C._pop_torch_function_stack() for _ in range(count)]
    stack = [each for each in reversed(stack) if each is not mode]
    if on:  # `set_default_device` insists on the very bottom.
        device = getattr(sys.modules.get("torch.utils._device"), "CURRENT_DEVICE", None)
        stack.insert(int(device is not None), mode)
    for each in stack:
        _C._push_on_torch_function_stack(each)


# Inside the first, neither a mode nor a subclass's `__torch_function__` runs. The second undoes it.
no_function_modes: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction


count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack


def no_dispatch_modes() -> AbstractContextManager[object]:
    """Such as a counter of operations. A subclass's `__torch_dispatch__` still runs."""
    context: AbstractContextManager[object] = _python_dispatch._disable_current_modes()
    return context


def with_function_modes() -> AbstractContextManager[None]:
    context: AbstractContextManager[None] = _C._EnableTorchFunction()
    return context


def in_transform() -> bool:
    """Under `torch.func`, a trace or an export, tensors are not what they seem."""
    traced = _C._are_functorch_transforms_active() or _C._get_tracing_state()
    return bool(traced or getattr(torch.compiler, "_is_compiling_flag", False))


def in_graph_capture() -> bool:
    """Reading a value on the host would invalidate the graph that an accelerator is capturing."""
    return bool(_IS_CAPTURING and _ACCELERATOR.is_initialized() and _IS_CAPTURING())


def autocast_now() -> dict[str, torch.dtype]:
    """The dtype of each device type for which autocast is on."""
    if not _C._is_any_autocast_enabled():
        return {}
    accelerator = torch.accelerator.current_accelerator()
    devices = ("cpu",) if accelerator is None else ("cpu", accelerator.type)
    return {d: torch.get_autocast_dtype(d) for d in devices if torch.is_autocast_enabled(d)}


def in_fake_mode() -> bool:
    """DTensor works out shapes by running an operation on tensors that have no values."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None
