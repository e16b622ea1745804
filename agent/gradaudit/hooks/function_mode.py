"""The function mode through which the agent intercepts single operations."""

import sys
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from gradaudit import sites
from gradaudit.hooks.events import Instead, Reaction
from gradaudit.hooks.operations import Facts, facts_of
from gradaudit.hooks.route import HIDDEN, IN_OPERATION, ROUTE, handle
from gradaudit.torch_internals.compiler import never_compile
from gradaudit.torch_internals.modes import set_function_mode

OnOperation = Callable[[Callable[..., Any], Facts, Any, Any], Reaction]

# How many calls and returns it waits for a moment at which it can leave the stack.
_PATIENCE = 2000
_HANDS_OVER = "handle_torch_function"


class FunctionMode(TorchFunctionMode):
    """It is on the mode stack only while it is wanted: its mere presence changes some kernels."""

    def __init__(self, on_operation: OnOperation) -> None:
        super().__init__()
        self._on_operation = on_operation
        self._patience = 0
        self._caller: FrameType | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or (facts := facts_of(func)) is None:
            return func(*args, **kwargs)
        if ROUTE.mode is not self:  # Training has moved to another thread, or its audit has ended.
            handle(self.leave_soon)
        inside, finish = ROUTE.inside, None
        if (
            ROUTE.mode is not self
            or inside & (IN_OPERATION | HIDDEN)
            or get_ident() != ROUTE.thread
        ):
            return func(*args, **kwargs)
        try:
            ROUTE.inside = inside | IN_OPERATION
            reaction: Any = handle(self._on_operation, func, facts, args, kwargs)
            if type(reaction) is Instead:
                instead, reaction = reaction
                finish = reaction
                result = instead(func, args, kwargs)
            else:
                finish = reaction
                result = func(*args, **kwargs)
            if reaction is not None:
                finish = None
                handle(reaction, result, None)
            ROUTE.inside = inside
            return result
        except BaseException as error:
            try:
                ROUTE.unwind(finish, error, inside | IN_OPERATION)
            finally:
                ROUTE.inside = inside
            if not inside:
                handle(ROUTE.receiver.call_raised)
            raise

    def leave_soon(self) -> None:
        """Leave the stack after the operation under way, at whose end torch puts the mode back.

        A profile function is the one way to run code just after that, in this thread. Under a
        profiler the mode stays on until the next patched call.
        """
        if not self._patience and sys.getprofile() is None:
            self._patience = _PATIENCE
            sys.setprofile(self._leave_in_caller)
        if self._patience:
            self._caller = _caller_of_operation()

    def _leave_in_caller(self, frame: FrameType, _event: str, _argument: Any) -> None:
        """In any other frame, torch may have seen the mode and be about to take it off itself."""
        self._patience -= 1
        if (safe := frame is self._caller) or not self._patience:
            sys.setprofile(None)
            self._caller, self._patience = None, 0
            if safe and ROUTE.mode is self:
                ROUTE.enter(ROUTE.inside)
            elif safe:
                set_function_mode(self, False)


def pause_until_return(frame: FrameType) -> None:
    """Report the `forward` that this frame runs as one call, if its layer is in eval mode."""
    values, code, inside = frame.f_locals, frame.f_code, ROUTE.inside
    layer = values.get("self")
    if getattr(layer, "training", True) or not ROUTE.is_current() or sys.getprofile() is not None:
        return
    arguments = {name: values[name] for name in code.co_varnames[1 : code.co_argcount]}
    finish = ROUTE.receiver.fast_path_call((layer,), arguments)

    def at_return(running: FrameType, event: str, result: Any) -> None:
        if running is frame and event == "return":
            sys.setprofile(None)
            if callable(finish):
                handle(finish, result, None)
            ROUTE.enter(inside)

    sys.setprofile(at_return)


def _caller_of_operation() -> FrameType | None:
    """The innermost frame that is not torch's, nor hands its calls to a mode as torch's do."""
    for frame in sites.frames():
        code = frame.f_code
        if not (sites.is_torch_or_agent(code.co_filename) or _HANDS_OVER in code.co_names):
            return frame
    return None


never_compile(FunctionMode.__torch_function__, nor_callees=False)
never_compile(FunctionMode._leave_in_caller, nor_callees=True)
