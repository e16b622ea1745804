"""Which thread trains. Only its calls are recorded."""

import threading
from collections.abc import Callable

from gradaudit.hooks.function_mode import FunctionMode, OnOperation
from gradaudit.hooks.route import IN_BACKWARD, IN_CALL, IN_OPERATION, REPLAYING, ROUTE
from gradaudit.torch_internals.modes import (
    count_function_modes,
    function_mode_at,
    set_function_mode,
)

_BUSY = IN_CALL | IN_BACKWARD | IN_OPERATION | REPLAYING


class TrainingThread:
    def __init__(self, moved: Callable[[], None]) -> None:
        """`moved` is called in a thread that has taken over."""
        self._moved = moved
        self._thread = threading.current_thread()
        self.has_trained = False

    def begin(self, on_operation: OnOperation) -> None:
        self._on_operation = on_operation
        self._take_over()

    def claim(self, *, insist: bool) -> bool:
        """Follow training to this thread. Without `insist`, not away from one that still trains."""
        if threading.get_ident() != ROUTE.thread:
            busy = ROUTE.inside & _BUSY or (self.has_trained and not insist)
            if busy and self._thread.is_alive():
                return False
            self._take_over()
            self._moved()
        self.has_trained = True
        return True

    def _take_over(self) -> None:
        _drop_earlier_modes()
        self._thread, inside = threading.current_thread(), ROUTE.inside
        if ROUTE.thread != threading.get_ident():
            ROUTE.thread, inside = threading.get_ident(), 0
        ROUTE.mode = FunctionMode(self._on_operation)
        ROUTE.enter(inside)

    def end(self) -> None:
        ROUTE.close()
        _drop_earlier_modes()


def _drop_earlier_modes() -> None:
    """Those that this thread still has from when it trained."""
    for mode in list(map(function_mode_at, range(count_function_modes()))):
        if isinstance(mode, FunctionMode):
            set_function_mode(mode, False)
