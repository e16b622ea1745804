"""The function mode through which the agent hears single operations."""

import itertools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from gradaudit import sites
from gradaudit.host.events import Reaction, call_through, handle
from gradaudit.host.queries import is_query
from gradaudit.torch_internals.compiler import never_compile
from gradaudit.torch_internals.modes import set_function_mode

OnOperation = Callable[[Callable[..., Any], Any, Any], Reaction]

# How many calls and returns it waits for a moment at which it can leave the stack.
_PATIENCE = 2000


class Listener(TorchFunctionMode):
    """It is on the mode stack only while it is wanted: its mere presence changes some kernels."""

    def __init__(self, on_operation: OnOperation) -> None:
        super().__init__()
        self.on = False
        # Torch takes a mode off the stack while it handles a call, and puts it back after.
        self.handling = False
        self._leaving = False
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
        events = itertools.count()

        def at_next_call(frame: FrameType, _event: str, _argument: Any) -> None:
            safe = not self.handling and not sites.is_torch_or_agent(frame.f_code.co_filename)
            if safe or not self._leaving or next(events) > _PATIENCE:
                sys.setprofile(None)
                if safe and self._leaving:
                    self.switch(False)

        if not self._leaving and sys.getprofile() is None:
            self._leaving = True
            never_compile(at_next_call, nor_callees=True)
            sys.setprofile(at_next_call)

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
