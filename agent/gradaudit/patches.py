"""Every patch that the agent makes to torch. `uninstall` undoes them all."""

import functools
import os
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradaudit import torch_internals as internals
from gradaudit.attachment import ATTACHMENT, decline
from gradaudit.guard import guard
from gradaudit.host import built
from gradaudit.host.events import ROUTE, Handler, Reaction, call_through
from gradaudit.host.imports import when_imported
from gradaudit.host.listener import Listener
from gradaudit.torch_internals.compiler import keep_scriptable, never_compile
from gradaudit.torch_internals.distributed import (
    BEFORE_FORWARD,
    JOIN_END,
    JOINED_ITERATION,
    JOINED_REDUCTION,
    REGISTER_BUILTIN_HOOK,
    REGISTER_HOOK,
    SYNC_BUFFERS,
)
from gradaudit.torch_internals.fsdp import FSDP_REDUCE
from gradaudit.torch_internals.saved import has_raw_saved_tensors, note_saving_hooks

_DDP = "nn.parallel.DistributedDataParallel"
_SAVING_HOOKS = "autograd.graph.saved_tensors_hooks"
_ABSENT = object()
_UNSUPPORTED = {
    "deepspeed": ("DeepSpeedEngine.__init__", "DeepSpeed"),
    "torch.distributed.fsdp": ("FullyShardedDataParallel.__init__", "FSDP1"),
    "torch.distributed.pipelining": ("PipelineStage.__init__", "pipeline parallelism"),
    "torch.distributed.tensor.parallel": ("parallelize_module", "tensor parallelism"),
}

_undo: list[Callable[[], None]] = []


def install(*, automatic: bool) -> None:
    """With `automatic`, every model built from now on is audited."""
    ATTACHMENT.automatic |= automatic
    if _undo or not torch.distributed.is_available():
        return
    if not internals.has(internals.WATCH):
        decline(f"torch {torch.__version__} lacks what {internals.WATCH} needs")
        return
    try:
        _keep_from_compiler()
        _patch_ddp()
        _patch_training_loop()
        for module in _UNSUPPORTED:
            when_imported(module, functools.partial(guard, _patch_parallelism, module))
    except Exception:
        uninstall()
        raise


def uninstall() -> None:
    while _undo:
        _undo.pop()()


def _keep_from_compiler() -> None:
    never_compile(guard, nor_callees=True)
    # These call the script's code, which must be compiled as if they were not there.
    passing = (
        call_through,
        Listener.__torch_function__,
        _around(print, print),
        _when_heard(print, ""),
    )
    for passed in (*passing, _hook("")):
        never_compile(passed, nor_callees=False)


def _patch_ddp() -> None:
    _wrap(f"{_DDP}.__init__", ATTACHMENT.ddp_built)
    _wrap(f"{_DDP}.__setstate__", ATTACHMENT.ddp_built)
    _wrap(f"{_DDP}.forward", _event("model_call"))
    _wrap(REGISTER_HOOK, ATTACHMENT.hook_registered)
    _wrap(REGISTER_BUILTIN_HOOK, ATTACHMENT.builtin_hook_registered)
    _wrap(BEFORE_FORWARD, ATTACHMENT.before_ddp_forward)
    _wrap(SYNC_BUFFERS, ATTACHMENT.buffers_synced)
    _wrap(JOINED_ITERATION, ATTACHMENT.joined)
    _wrap(JOINED_REDUCTION, ATTACHMENT.joined_reduction)
    _wrap(JOIN_END, ATTACHMENT.join_ended)
    join = torch.distributed.algorithms.join.Join
    notify = _around(join.notify_join_context, ATTACHMENT.join_notified)
    _set(join, "notify_join_context", staticmethod(notify))


def _patch_training_loop() -> None:
    for name in ("backward", "grad"):
        _wrap(f"autograd.{name}", _event(name))
        keep_scriptable(getattr(torch.autograd, name), f"aten::{name}")
    _wrap("Tensor.backward", _event("unheard_call"))
    _wrap("optim.Optimizer.__init__", ATTACHMENT.optimizer_built)
    _wrap("optim.Optimizer.zero_grad", _event("zero_grad"))
    _wrap("nn.Module.zero_grad", _event("zero_grad"))
    _wrap("amp.GradScaler.scale", _event("scale_loss"))
    _wrap("amp.GradScaler.step", _event("scaler_step"))
    _undo.append(register_optimizer_step_pre_hook(_hook("before_update")).remove)
    _undo.append(register_optimizer_step_post_hook(_hook("after_update")).remove)
    if not internals.has(internals.REPLAY):
        return
    _wrap(internals.NEXT_BATCH, _event("next_batch"))
    _wrap(f"{_SAVING_HOOKS}.__enter__", _event("enter_saving_hooks"))
    module, function = torch.nn.Module, torch.autograd.Function
    _set(module, "__call__", _when_heard(module.__call__, "module_call"))
    descriptor = vars(function)["apply"]

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return descriptor.__get__(None, cls)(*args, **kwargs)

    never_compile(apply, nor_callees=False)
    _set(function, "apply", classmethod(_when_heard(apply, "function_apply")))
    if not has_raw_saved_tensors():
        for name, change in (("__enter__", 1), ("__exit__", -1)):
            _wrap(f"{_SAVING_HOOKS}.{name}", functools.partial(note_saving_hooks, change))
    # A function mode takes these off their fast path, also when `.forward()` is called directly.
    for name in ("MultiheadAttention", "TransformerEncoderLayer", "TransformerEncoder"):
        layer = getattr(torch.nn, name)
        _set(layer, "forward", _when_heard(layer.forward, "fast_path_call"))
    _set(torch.nn.Parameter, "__init__", _parameter_init)
    _set(torch, "compile", _compile(torch.compile))


def _patch_fsdp() -> None:
    try:
        sharded = internals.resolve("distributed.fsdp.FSDPModule")
        _wrap(FSDP_REDUCE, ATTACHMENT.shards_reduced)
    except AttributeError:
        decline(f"FSDP2 of torch {torch.__version__} is not supported")
        return

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return super(sharded, self).__call__(*args, **kwargs)

    never_compile(call, nor_callees=False)
    _set(sharded, "__call__", _around(call, ATTACHMENT.sharded_call))


def _patch_parallelism(module: str) -> None:
    if not _undo:
        return
    if module == "torch.distributed.fsdp":
        _patch_fsdp()
    path, stack = _UNSUPPORTED[module]
    kind, _, name = path.rpartition(".")
    owner = getattr(sys.modules[module], kind, None) if kind else sys.modules[module]
    if hasattr(owner, name):
        reason = f"{stack} is not supported"
        _set(owner, name, _around(getattr(owner, name), lambda args, kwargs: decline(reason)))


def _event(name: str) -> Handler:
    def handler(args: Any, kwargs: Any) -> Reaction:
        reaction: Reaction = getattr(ROUTE.receiver, name)(args, kwargs)
        return reaction

    return handler


def _around(original: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        return call_through(guard(handler, args, kwargs), original, args, kwargs)

    return patched


def _when_heard(original: Callable[..., Any], event: str) -> Callable[..., Any]:
    """Like `_around`, for calls that a model makes by the thousand."""
    handler = _event(event)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not ROUTE.hearing:
            return original(*args, **kwargs)
        return call_through(guard(handler, args, kwargs), original, args, kwargs)

    return patched


def _hook(event: str) -> Callable[[Any, Any, Any], None]:
    def hook(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_dynamo_compiling():
            guard(getattr(ROUTE.receiver, event), optimizer)

    return hook


def _parameter_init(self: torch.nn.Parameter, *args: Any, **kwargs: Any) -> None:
    if not is_dynamo_compiling():
        guard(built.note, self)


def _compile(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def compile(*args: Any, **kwargs: Any) -> Any:
        compiled = original(*args, **kwargs)
        if is_dynamo_compiling() or not ((args and args[0] is not None) or "model" in kwargs):
            return compiled
        guard(ATTACHMENT.compiled, compiled)
        if not isinstance(compiled, FunctionType):
            return compiled
        return _around(compiled, lambda a, k: ROUTE.receiver.compiled_call(compiled, a, k))

    return compile


def _wrap(path: str, handler: Handler) -> None:
    owner, _, name = path.rpartition(".")
    _set(internals.resolve(owner), name, _around(internals.resolve(path), handler))


def _set(owner: Any, name: str, value: Any) -> None:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    _undo.append(
        lambda: delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)
    )


os.register_at_fork(after_in_child=ATTACHMENT.forked)
