"""The wrappers that `patching.around` cannot make: those that a model calls by the thousand, and
those that note what the script builds."""

import functools
import sys
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.backends import mha
from torch.compiler import is_dynamo_compiling

from gradaudit.guard import guard
from gradaudit.hooks import built, live
from gradaudit.hooks.events import Reaction
from gradaudit.hooks.function_mode import pause_until_return
from gradaudit.hooks.patching import Function, around
from gradaudit.hooks.route import ROUTE, handle
from gradaudit.torch_internals.compiler import never_compile
from gradaudit.torch_internals.modules import is_torchs_own_call


def module_call(original: Function) -> Function:
    """Make `Module.__call__`. Inside a model it does what torch's own does, and so adds no call."""
    intercepted, replaces = around(original, "module_call"), is_torchs_own_call(original)

    # The profiler reads the local named `self`.
    @functools.wraps(original)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if ROUTE.modules:
            return intercepted(self, *args, **kwargs)
        if replaces and self._compiled_call_impl is None:
            return self._call_impl(*args, **kwargs)
        return original(self, *args, **kwargs)

    never_compile(call, nor_callees=False)
    return call


def next_call(mixin: type) -> Function:
    """Make a `__call__` for a class that has none, which passes on to the next class's."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        module: Any = super(mixin, self)
        return module.__call__(*args, **kwargs)

    never_compile(call, nor_callees=False)
    return call


def function_apply(original: Function) -> Function:
    intercepted = around(original, "function_apply")

    @functools.wraps(original)
    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if ROUTE.modules:
            return intercepted(cls, *args, **kwargs)
        return original(cls, *args, **kwargs)

    never_compile(apply, nor_callees=False)
    return apply


def fast_path_switch(original: Function) -> Function:
    """Make `get_fastpath_enabled`, which torch's attention layers call as their `forward` begins.

    A function mode takes them off their fast path, which changes bits. It is on there only if the
    script has called `.forward()` directly.
    """

    @functools.wraps(original)
    def is_enabled() -> Any:
        if ROUTE.on and not is_dynamo_compiling():
            handle(pause_until_return, sys._getframe(1))
        return mha._is_fastpath_enabled

    never_compile(is_enabled, nor_callees=True)
    return is_enabled


def module_builder(original: Function) -> Function:
    @functools.wraps(original)
    def build(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        if not is_dynamo_compiling():
            guard(live.note_module, self)
        original(self, *args, **kwargs)

    never_compile(build, nor_callees=False)
    return build


def parameter_builder(_original: Function) -> Function:
    def build(self: nn.Parameter, *args: Any, **kwargs: Any) -> None:
        if not is_dynamo_compiling():
            guard(built.note, self)
            handle(ROUTE.receiver.parameter_built)

    return build


def compiler(original: Function) -> Function:
    @functools.wraps(original)
    def compile(*args: Any, **kwargs: Any) -> Any:
        compiled = original(*args, **kwargs)
        if is_dynamo_compiling() or not ((args and args[0] is not None) or "model" in kwargs):
            return compiled
        if isinstance(compiled, FunctionType):
            return around(compiled, lambda a, k: ROUTE.receiver.compiled_call(compiled, a, k))
        handle(ROUTE.receiver.module_compiled, compiled)
        return compiled

    return compile


def parameters_added(args: Any, kwargs: Any) -> Reaction:
    """Handle `add_param_group`, by which an optimizer's constructor adds its parameters too."""

    def finish(_result: Any, error: BaseException | None) -> None:
        if error is None and not ROUTE.receiver.replaying:
            if live.note_optimizer(args[0]):
                built.note(args[0])
            ROUTE.receiver.optimizer_changed(args[0])

    return finish


def step_hook(event: str) -> Function:
    """Make a hook for optimizers that reports this event."""

    def hook(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return None
        inside = ROUTE.inside
        try:
            return handle(getattr(ROUTE.receiver, event), optimizer, args, kwargs)
        except BaseException as error:
            ROUTE.unwind(None, error, inside)
            raise

    never_compile(hook, nor_callees=False)
    return hook


# For an optimizer that has hooks of its own.
AFTER_HOOKS = step_hook("after_step_hooks")
BEFORE_LATER_HOOKS = step_hook("before_later_hooks")
never_compile(guard, nor_callees=True)
