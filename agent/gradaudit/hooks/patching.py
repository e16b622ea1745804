"""How a function of torch is wrapped, and unwrapped again."""

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from gradaudit.guard import guard
from gradaudit.hooks.events import ROUTE, Handler, Reaction, call_through, handle
from gradaudit.hooks.imports import when_imported
from gradaudit.torch_internals import resolve

_ABSENT = object()
_undo: list[Callable[[], None]] = []
_wrapped_late: set[str] = set()


def is_patched() -> bool:
    return bool(_undo)


def on_uninstall(undo: Callable[[], None]) -> None:
    _undo.append(undo)


def uninstall() -> None:
    while _undo:
        _undo.pop()()


def replace(owner: Any, name: str, value: Any) -> None:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    on_uninstall(
        lambda: delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)
    )


def wrap(path: str, handler: Handler) -> None:
    """Have `handler` hear each call of the function at this path below `torch`."""
    owner, _, name = path.rpartition(".")
    replace(resolve(owner), name, around(resolve(path), handler))


def wrap_once(path: str, handler: Handler) -> None:
    """For a patch that waits for the first model that needs it."""
    if path not in _wrapped_late:
        wrap(path, handler)
        _wrapped_late.add(path)
        on_uninstall(_wrapped_late.clear)


def when_loaded(module: str, patch: Callable[[], None]) -> None:
    """Patch a module once the script imports it, unless the patches are gone by then."""
    wanted = [True]
    on_uninstall(wanted.clear)
    when_imported(module, lambda: guard(patch) if wanted else None)


def routed(event: str) -> Handler:
    """The handler that passes a call on to this method of the current receiver."""

    def handler(args: Any, kwargs: Any) -> Reaction:
        reaction: Reaction = getattr(ROUTE.receiver, event)(args, kwargs)
        return reaction

    return handler


def around(original: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        return call_through(handle(handler, args, kwargs), original, args, kwargs)

    return patched


def when_heard(original: Callable[..., Any], event: str) -> Callable[..., Any]:
    """Like `around`, for calls that a model makes by the thousand."""
    handler = routed(event)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not ROUTE.hearing:
            return original(*args, **kwargs)
        return call_through(handle(handler, args, kwargs), original, args, kwargs)

    return patched
