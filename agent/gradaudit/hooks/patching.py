"""How a function is wrapped, and unwrapped again. `startup/patches.py` lists which ones are."""

import functools
from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch.compiler import is_dynamo_compiling

from gradaudit.hooks.events import Handler, Instead, Reaction
from gradaudit.hooks.route import HIDDEN, ROUTE, handle
from gradaudit.torch_internals.compiler import never_compile

Function = Callable[..., Any]

_ABSENT = object()
_undo: list[Callable[[], object]] = []
# By name: what installs the patches that wait until a script needs them.
_on_demand: dict[str, Callable[[], None]] = {}


def is_patched() -> bool:
    return bool(_undo)


def on_uninstall(undo: Callable[[], object]) -> None:
    _undo.append(undo)


def uninstall() -> None:
    _on_demand.clear()
    while _undo:
        _undo.pop()()


def replace(owner: Any, name: str, value: Any) -> None:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    on_uninstall(
        lambda: delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)
    )


def when_demanded(name: str, install: Callable[[], None]) -> None:
    _on_demand[name] = install


def demand(name: str) -> None:
    """Install the patches that wait under this name, unless they are there already."""
    if install := _on_demand.pop(name, None):
        install()


def around(original: Function, handler: Handler | str) -> Function:
    """Wrap a function so that a handler, or the receiver's method of that name, gets its calls.

    The function's own errors pass through, and those of the handler do not.
    """
    event = handler if isinstance(handler, str) else ""

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        inside, finish = ROUTE.inside if get_ident() == ROUTE.thread else 0, None
        try:
            chosen: Any = getattr(ROUTE.receiver, event) if event else handler
            reaction: Any = handle(chosen, args, kwargs)
            if type(reaction) is Instead:
                result = reaction.function(original, args, kwargs)
            else:
                finish = reaction
                result = original(*args, **kwargs)
                if finish is not None:
                    finish = None
                    handle(reaction, result, None)
            if reaction is not None or ROUTE.inside != inside:
                ROUTE.enter(inside)
            return result
        except BaseException as error:
            ROUTE.unwind(finish, error, inside)
            raise

    return patched


def hidden(original: Function) -> Function:
    """Wrap a function so that it runs with the agent's function mode off."""

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not ROUTE.on or get_ident() != ROUTE.thread:
            return original(*args, **kwargs)
        inside = ROUTE.inside
        try:
            ROUTE.enter(inside | HIDDEN)
            result = original(*args, **kwargs)
            ROUTE.enter(inside)
            return result
        except BaseException as error:
            ROUTE.unwind(None, error, inside)
            raise

    return patched


def hide() -> Reaction:
    """A handler's reaction that hides the patched call from the function mode."""
    if ROUTE.on:
        ROUTE.enter(ROUTE.inside | HIDDEN)
    return None


never_compile(handle, nor_callees=True)
never_compile(type(ROUTE).enter, nor_callees=True)
never_compile(type(ROUTE).unwind, nor_callees=True)
# These call the script's code, which must be compiled as if they were not there.
never_compile(around(print, ""), nor_callees=False)
never_compile(hidden(print), nor_callees=False)
