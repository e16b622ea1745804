"""`torch.func`: inside a transform tensors are not what they seem, so its call is taken whole."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from gradaudit.hooks.events import ROUTE, Reaction
from gradaudit.hooks.patching import around, replace, routed, wrap
from gradaudit.torch_internals.compiler import never_compile
from gradaudit.torch_internals.modes import in_transform

# These return the transformed function, and the others run it.
_TRANSFORMING = ("vmap", "grad", "grad_and_value", "jacrev", "jacfwd", "hessian")
_RUNNING = ("jvp", "functional_call")


def install() -> None:
    for name in _TRANSFORMING:
        replace(torch.func, name, _transforming(getattr(torch.func, name)))
    replace(torch, "vmap", torch.func.vmap)
    for name in _RUNNING:
        replace(torch.func, name, _taken_whole(getattr(torch.func, name)))
    # It fails if anything has looked at the size of one of its symbolic tensors.
    wrap("export.export", routed("setup_call"))


def _taken_whole(function: Callable[..., Any]) -> Callable[..., Any]:
    """As compiled code, it may hold the call of the model or a part of the loss."""

    def called(args: Any, kwargs: Any) -> Reaction:
        return None if in_transform() else ROUTE.receiver.compiled_call(function, args, kwargs)

    return around(function, called)


def _transforming(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def transform(*args: Any, **kwargs: Any) -> Any:
        transformed = original(*args, **kwargs)
        return transformed if is_dynamo_compiling() else _taken_whole(transformed)

    never_compile(transform, nor_callees=False)
    return transform
