"""`torch.func`: inside a transform tensors are not what they seem, so its call is taken whole."""

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from gradaudit.hooks.events import Reaction
from gradaudit.hooks.patching import around
from gradaudit.hooks.route import ROUTE
from gradaudit.torch_internals.compiler import never_compile
from gradaudit.torch_internals.modes import in_transform


def taken_whole(function: Callable[..., Any]) -> Callable[..., Any]:
    """As compiled code, it may hold the call of the model or a part of the loss."""

    def called(args: Any, kwargs: Any) -> Reaction:
        return None if in_transform() else ROUTE.receiver.compiled_call(function, args, kwargs)

    return around(function, called)


def transforming(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def transform(*args: Any, **kwargs: Any) -> Any:
        transformed = original(*args, **kwargs)
        return transformed if is_dynamo_compiling() else taken_whole(transformed)

    never_compile(transform, nor_callees=False)
    return transform
