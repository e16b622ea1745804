"""The function mode through which the agent hears single operations."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from gradaudit import sites
from gradaudit.hooks.events import Reaction, call_through, handle
from gradaudit.hooks.queries import is_query
from gradaudit.torch_internals.compiler import never_compile
from gradaudit.torch_internals.modes import set_function_mode

OnOperation = Callable[[Callable[..., Any], Any, Any], Reaction]

# How many calls and returns it waits for a moment at which it can leave the stack.
_PATIENCE = 2000
_HANDS_OVER = "handle_torch_function"


class Listener(TorchFunctionMode):
    """It is on the mode stack only while it is wanted: its mere presence changes some kernels."""

    def __init__(self, on_operation: OnOperation) -> None:
        super().__init__()
        self.on = False
        # Torch takes a mode off the stack while it handles a call, and puts it back after.
        self.handling = False
        self._leaving = False
        self._patience = 0
        self._caller: FrameType | None = None
        self._on_operation = on_operation

    def switch(self, on: bool) -> None:
        if not self.handling:
            self._leaving = False
            if on != self.on:
                self.on = on
                set_function_mode(self, on)

    def switch_off_soon(self) -> None:
        """For use while it handles a call, after which torch puts it back on the stack.

        A profile function is the one way to run code just after that, in this thread. Under a
        profiler the mode stays on until the next switch.
        """
        if not self._leaving and sys.getprofile() is None:
            self._leaving, self._patience = True, _PATIENCE
            sys.setprofile(self._leave_in_caller)
        if self._patience:
            self._caller = _caller_of_operation()

    def _leave_in_caller(self, frame: FrameType, _event: str, _argument: Any) -> None:
        """In any other frame, torch may have seen the mode and be about to take it off itself."""
        self._patience -= 1
        safe = frame is self._caller and not self.handling
        if safe or not self._leaving or not self._patience:
            sys.setprofile(None)
            self._caller, self._patience = None, 0
            if safe and self._leaving:
                self.switch(False)

    def abandon(self) -> None:
        """Another thread cannot take it off this thread's stack, so it leaves at its next call."""
        self._on_operation = lambda *_: self.switch_off_soon()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or not self.on or self.handling or is_query(func):
            return func(*args, **kwargs)
        self.handling = True
        try:
            return call_through(handle(self._on_operation, func, args, kwargs), func, args, kwargs)
        finally:
            self.handling = False


never_compile(Listener._leave_in_caller, nor_callees=True)


def _caller_of_operation() -> FrameType | None:
    """The innermost frame that is not torch's, nor hands its calls to a mode as torch's do."""
    for frame in sites.frames():
        code = frame.f_code
        if not (sites.is_torch_or_agent(code.co_filename) or _HANDS_OVER in code.co_names):
            return frame
    return None
