"""The hooks around an optimizer's step, and the clipping before it."""

import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

_GLOBALS = vars(sys.modules[Optimizer.__module__])
# The hooks that run before the step of every optimizer, and those of one optimizer's own.
GLOBAL_HOOKS: Sized = _GLOBALS["_global_optimizer_pre_hooks"]
hooks_before_step: Callable[[Optimizer], Sized] = operator.attrgetter("_optimizer_step_pre_hooks")
hooks_after_step: Callable[[Optimizer], Sized] = operator.attrgetter("_optimizer_step_post_hooks")


def put_step_hook_last(optimizer: Optimizer, hook: Callable[..., Any]) -> None:
    """A global hook may call it: the optimizer's own hooks are read only after the global ones."""
    hooks = optimizer._optimizer_step_pre_hooks
    key = next((key for key, each in hooks.items() if each is hook), None)
    if key is None:
        optimizer.register_step_pre_hook(hook)
    else:
        hooks[key] = hooks.pop(key)


def put_first_after_step(optimizer: Optimizer, hook: Callable[..., Any]) -> None:
    hooks: Any = optimizer._optimizer_step_post_hooks
    if hook not in hooks.values():
        hooks.move_to_end(optimizer.register_step_post_hook(hook).id, last=False)


def is_in_a_step() -> bool:
    """As a closure is. Every optimizer's `step` lies in this wrapper of torch's."""
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_code.co_name == "wrapper" and frame.f_globals is _GLOBALS):
        frame = frame.f_back
    return frame is not None


def has_yet_to_unscale(scaler: Any) -> bool:
    """Whether it is enabled, and has unscaled for no optimizer since its last `update`."""
    return bool(scaler.is_enabled()) and all(
        each["stage"].name == "READY" for each in scaler._per_optimizer_states.values()
    )


@contextmanager
def norms_reported(report: Callable[[Any, Any], object]) -> Iterator[None]:
    """Pass on the gradients and their norms, as `clip_grad_norm_` computes them in this thread."""
    original, thread = torch._foreach_norm, threading.get_ident()

    def reporting(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        norms = original(tensors, *args, **kwargs)
        if threading.get_ident() == thread:
            report(tensors, norms)
        return norms

    try:
        torch._foreach_norm = reporting  # type: ignore[assignment]
        yield
    finally:
        torch._foreach_norm = original
