"""The patches that every kind of training needs: modules, backward, optimizers and scalers."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradaudit import torch_internals
from gradaudit.guard import guard
from gradaudit.hooks import built, live, transforms, warning_lines
from gradaudit.hooks.events import ROUTE, Reaction, call_through, handle
from gradaudit.hooks.function_mode import Listener
from gradaudit.hooks.loaders import BATCHES
from gradaudit.hooks.patching import (
    around,
    is_patched,
    on_uninstall,
    replace,
    routed,
    when_heard,
    wrap,
)
from gradaudit.hooks.queries import is_query
from gradaudit.hooks.saves import SAVES
from gradaudit.torch_internals.compiler import keep_scriptable, never_compile
from gradaudit.torch_internals.saved import has_raw_saved_tensors, note_saving_hooks

_SAVING_HOOKS = "autograd.graph.saved_tensors_hooks"


def install() -> None:
    if is_patched():
        return
    _keep_from_compiler()
    warning_lines.install()
    _patch_backward()
    _patch_optimizers()
    _patch_modules()
    SAVES.install()
    wrap("utils.data.DistributedSampler.__iter__", routed("sampler_started"))
    if torch_internals.has(torch_internals.REPLAY):
        _patch_for_replays()


def _keep_from_compiler() -> None:
    for own in (guard, handle, is_query):
        never_compile(own, nor_callees=True)
    # These call the script's code, which must be compiled as if they were not there.
    wrappers = (around(print, print), when_heard(print, ""), _step_hook(""))
    for passed in (call_through, Listener.__torch_function__, *wrappers):
        never_compile(passed, nor_callees=False)


def _patch_backward() -> None:
    for name in ("backward", "grad"):
        wrap(f"autograd.{name}", routed(name))
        on_uninstall(keep_scriptable(getattr(torch.autograd, name), f"aten::{name}"))
    wrap("Tensor.backward", routed("unheard_call"))


def _patch_optimizers() -> None:
    wrap("optim.Optimizer.add_param_group", _parameters_added)
    wrap("optim.Optimizer.zero_grad", routed("zero_grad"))
    wrap("nn.Module.zero_grad", routed("zero_grad"))
    wrap("amp.GradScaler.scale", routed("scale_loss"))
    wrap("amp.GradScaler.step", routed("scaler_step"))
    # It leaves finite gradients finite, so it needs neither a record nor a second look.
    wrap("amp.GradScaler.unscale_", routed("unheard_call"))
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        wrap(f"nn.utils.{name}", routed("clipping"))
    on_uninstall(register_optimizer_step_pre_hook(_step_hook("before_update")).remove)
    on_uninstall(register_optimizer_step_post_hook(_step_hook("after_update")).remove)


def _patch_modules() -> None:
    module = torch.nn.Module
    replace(module, "__call__", when_heard(module.__call__, "module_call"))
    for name in ("__init__", "__setstate__"):
        replace(module, name, _noting_module(getattr(module, name)))
    replace(torch, "compile", _compile(torch.compile))


def _patch_for_replays() -> None:
    wrap(torch_internals.NEXT_BATCH, routed("next_batch"))
    BATCHES.install()
    wrap(f"{_SAVING_HOOKS}.__enter__", routed("enter_saving_hooks"))
    wrap("distributions.Distribution.__init__", routed("distribution_built"))
    function = torch.autograd.Function
    descriptor = vars(function)["apply"]

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return descriptor.__get__(None, cls)(*args, **kwargs)

    never_compile(apply, nor_callees=False)
    replace(function, "apply", classmethod(when_heard(apply, "function_apply")))
    if not has_raw_saved_tensors():
        for name, change in (("__enter__", 1), ("__exit__", -1)):
            wrap(f"{_SAVING_HOOKS}.{name}", functools.partial(note_saving_hooks, change))
    # A function mode takes these off their fast path, also when `.forward()` is called directly.
    for name in ("MultiheadAttention", "TransformerEncoderLayer", "TransformerEncoder"):
        layer = getattr(torch.nn, name)
        replace(layer, "forward", when_heard(layer.forward, "fast_path_call"))
    replace(torch.nn.Parameter, "__init__", _parameter_init)
    transforms.install()


def _parameters_added(args: Any, kwargs: Any) -> Reaction:
    """An optimizer's constructor adds its parameters this way too."""

    def finish(_result: Any, error: BaseException | None) -> None:
        if error is None and not ROUTE.receiver.replaying:
            if live.note_optimizer(args[0]):
                built.note(args[0])
            ROUTE.receiver.optimizer_changed(args[0])

    return finish


def _step_hook(event: str) -> Callable[[Any, Any, Any], Any]:
    def hook(optimizer: Any, args: Any, kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return None
        return handle(getattr(ROUTE.receiver, event), optimizer, args, kwargs)

    return hook


# For an optimizer that has hooks of its own.
AFTER_HOOKS = _step_hook("after_step_hooks")
BEFORE_LATER_HOOKS = _step_hook("before_later_hooks")


def _noting_module(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def noting(self: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        if not is_dynamo_compiling():
            guard(live.note_module, self)
        original(self, *args, **kwargs)

    never_compile(noting, nor_callees=False)
    return noting


def _parameter_init(self: torch.nn.Parameter, *args: Any, **kwargs: Any) -> None:
    if not is_dynamo_compiling():
        guard(built.note, self)
        handle(ROUTE.receiver.parameter_built)


def _compile(original: Callable[..., Any]) -> Callable[..., Any]:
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
