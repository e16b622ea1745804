"""The function mode through which the agent hears single operations."""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from gradaudit.host.events import Reaction, call_through, handle
from gradaudit.torch_internals.modes import set_function_mode


class Listener(TorchFunctionMode):
    """It is on the mode stack only while it is wanted: its mere presence changes some kernels."""

    def __init__(self, on_operation: Callable[[Callable[..., Any], Any, Any], Reaction]) -> None:
        super().__init__()
        self.on = False
        # Torch takes a mode off the stack while it handles a call, and puts it back after.
        self.handling = False
        self._on_operation = on_operation

    def switch(self, on: bool) -> None:
        if on != self.on and not self.handling:
            self.on = on
            set_function_mode(self, on)

    def abandon(self) -> None:
        """Another thread cannot take it off this thread's stack, only make it deaf."""
        self.on = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or not self.on or self.handling:
            return func(*args, **kwargs)
        self.handling = True
        try:
            return call_through(handle(self._on_operation, func, args, kwargs), func, args, kwargs)
        finally:
            self.handling = False
