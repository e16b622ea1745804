"""Function modes, and the states in which tensors are not what they seem."""

import itertools
import operator
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils import _python_dispatch

_C: Any = torch._C
_DEVICE_TYPES = tuple(
    {"cpu", (torch.accelerator.current_accelerator() or torch.device("cpu")).type}
)


count_function_modes: Callable[[], int] = _C._len_torch_function_stack
function_mode_at: Callable[[int], object] = _C._get_function_stack_at
push_function_mode: Callable[[object], None] = _C._push_on_torch_function_stack
pop_function_mode: Callable[[], object] = _C._pop_torch_function_stack


def set_function_mode(mode: object, on: bool) -> None:
    """Put `mode` under the script's modes, or take it out, so that theirs unwind as before."""
    count = count_function_modes()
    if on == any(map(operator.is_, map(function_mode_at, range(count)), itertools.repeat(mode))):
        return
    stack = [pop_function_mode() for _ in range(count)]
    stack = [each for each in reversed(stack) if each is not mode]
    if on:  # `set_default_device` insists on the very bottom.
        device = getattr(sys.modules.get("torch.utils._device"), "CURRENT_DEVICE", None)
        stack.insert(int(device is not None), mode)
    for each in stack:
        push_function_mode(each)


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


in_autocast: Callable[[], bool] = _C._is_any_autocast_enabled


def autocast_now() -> dict[str, torch.dtype]:
    """The dtype of each device type for which autocast is on."""
    enabled = list(filter(torch.is_autocast_enabled, _DEVICE_TYPES))
    return dict(zip(enabled, map(torch.get_autocast_dtype, enabled), strict=True))


def in_fake_mode() -> bool:
    """DTensor works out shapes by running an operation on tensors that have no values."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None
