"""The hooks that run before and after an optimizer's step."""

import sys
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


def has_later_step_hooks(optimizer: Optimizer) -> bool:
    """Whether there is one besides the agent's global hook."""
    shared = vars(sys.modules[Optimizer.__module__]).get("_global_optimizer_pre_hooks", ())
    return len(shared) > 1 or bool(getattr(optimizer, "_optimizer_step_pre_hooks", None))


def put_step_hook_last(optimizer: Optimizer, hook: Callable[..., Any]) -> None:
    """A global hook may call it: the optimizer's own hooks are read only after the global ones."""
    hooks = optimizer._optimizer_step_pre_hooks
    key = next((key for key, each in hooks.items() if each is hook), None)
    if key is None:
        optimizer.register_step_pre_hook(hook)
    else:
        hooks[key] = hooks.pop(key)


def has_hooks_after_step(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_post_hooks)


def put_first_after_step(optimizer: Optimizer, hook: Callable[..., Any]) -> None:
    hooks: Any = optimizer._optimizer_step_post_hooks
    if hook not in hooks.values():
        hooks.move_to_end(optimizer.register_step_post_hook(hook).id, last=False)
