"""Where a replay comes between the script and torch. These patches lie over the agent's own."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, Protocol

import torch
from torch.compiler import is_dynamo_compiling

from gradaudit.capsule.start.arguments import WHOLE
from gradaudit.hooks import patching
from gradaudit.hooks.events import Finish
from gradaudit.hooks.function_mode import FunctionMode
from gradaudit.hooks.imports import when_imported
from gradaudit.hooks.operations import Facts, facts_of
from gradaudit.hooks.patching import Function
from gradaudit.hooks.route import REPLAYING, ROUTE, handle
from gradaudit.torch_internals import loaders
from gradaudit.torch_internals.compiler import never_compile

_WHOLE = Facts(WHOLE, False, False, False, False)

# The arguments to use, and what to call with the result.
Prepared = tuple[Any, Any, Callable[[Any], None]]


class Listener(Protocol):
    def is_listening(self) -> bool: ...
    def before_call(self, facts: Facts, target: Any, args: Any, kwargs: Any) -> Prepared: ...
    def batch_in_place_of(self, own: Any, iterator: Any) -> Any: ...
    def before_scaling(self, args: Any, kwargs: Any) -> Finish: ...


def install(listener: Listener) -> None:
    def call(facts: Facts | None, target: Any, run: Function, args: Any, kwargs: Any) -> Any:
        if facts is None or ROUTE.inside or not listener.is_listening():
            return run(*args, **kwargs)
        if (prepared := handle(listener.before_call, facts, target, args, kwargs)) is None:
            return run(*args, **kwargs)
        args, kwargs, finish = prepared
        result = None
        try:
            return (result := run(*args, **kwargs))
        finally:
            handle(finish, result)

    def method(original: Function) -> Function:
        def patched(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(self, *args, **kwargs)
            return call(_WHOLE, self, functools.partial(original, self), args, kwargs)

        never_compile(patched, nor_callees=False)
        return functools.wraps(original)(patched)

    def operation(original: Function) -> Function:
        def patched(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if is_dynamo_compiling():
                return original(mode, func, types, args, kwargs)
            run = functools.partial(_as_one_call, functools.partial(original, mode, func, types))
            return call(facts_of(func), None, run, args, kwargs or {})

        never_compile(patched, nor_callees=False)
        return patched

    def compiler(original: Function) -> Function:
        @functools.wraps(original)
        def compile(*args: Any, **kwargs: Any) -> Any:
            compiled = original(*args, **kwargs)
            if not (isinstance(compiled, FunctionType) and args and args[0] is not None):
                return compiled

            def whole(*args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling():
                    return compiled(*args, **kwargs)
                return call(_WHOLE, None, compiled, args, kwargs)

            never_compile(whole, nor_callees=False)
            return functools.wraps(compiled)(whole)

        return compile

    def loader(original: Function) -> Function:
        def next_batch(iterator: Any) -> Any:
            own = original(iterator)
            if ROUTE.inside & REPLAYING:
                return own
            batch = handle(listener.batch_in_place_of, own, iterator)
            return own if batch is None else batch

        return next_batch

    def patch_fsdp() -> None:
        mixin = sys.modules["torch.distributed.fsdp"].FSDPModule
        if "__call__" in vars(mixin):
            _wrap(mixin, "__call__", method)

    never_compile(call, nor_callees=False)
    _wrap(torch.nn.Module, "__call__", method)
    when_imported("torch.distributed.fsdp", patch_fsdp)
    apply = vars(torch.autograd.Function)["apply"].__func__
    patching.replace(torch.autograd.Function, "apply", classmethod(method(apply)))
    _wrap(FunctionMode, "__torch_function__", operation)
    _wrap(torch, "compile", compiler)
    _wrap(loaders.ITERATOR, "__next__", loader)
    scaling = functools.partial(patching.around, handler=listener.before_scaling)
    _wrap(torch.amp.GradScaler, "scale", scaling)


def _wrap(owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
    patching.replace(owner, name, wrap(getattr(owner, name)))


def _as_one_call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return function(args, kwargs)


never_compile(_as_one_call, nor_callees=False)
