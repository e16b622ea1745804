"""Where the training thread is, and so which of its calls are intercepted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any, TypeVar, cast

from gradaudit.guard import absorb
from gradaudit.hooks.events import ByThread, Finish, Receiver
from gradaudit.torch_internals.modes import (
    count_dispatch_modes,
    count_function_modes,
    function_mode_at,
    no_dispatch_modes,
    no_function_modes,
    pop_function_mode,
    push_function_mode,
    set_function_mode,
)
from gradaudit.torch_internals.profiler import is_profiling, unprofiled

T = TypeVar("T")

# The bits of `Route.inside`. With none set, the script's own loop is running.
# A call that the log records as one entry. A deep audit still intercepts its operations.
IN_CALL = 1
# A call that must find no function mode of the agent's.
HIDDEN = 2
IN_BACKWARD = 4
# A loader makes a batch in the middle of a step, and only what it overwrites matters.
LOADING = 8
# Torch takes a mode off its stack while that handles an operation, and puts it back after.
IN_OPERATION = 16
# A wrapper that owns its optimizer is updating the weights.
IN_WRAPPER = 32
REPLAYING = 64
TRACED_REPLAY = 128


class Route:
    """The state that all patches share.

    A handler adds to `inside` with `enter`, and the patch takes that back when its call ends,
    however it ends. So no exception can leave interception paused.
    """

    def __init__(self) -> None:
        self.receiver = Receiver()
        self.thread = 0
        self.inside = 0
        # The training thread's function mode, and whether it is on the stack.
        self.mode: Any = None
        self.on = False
        # Whether calls of modules and custom Functions are intercepted. In a model they are not.
        self.modules = False
        self.want_nothing()

    def want_nothing(self) -> None:
        """Reset what the agent's parts have asked for. `enter` applies such wishes."""
        # The log wants the operations that a replay needs, and those around them.
        self.wants_step = self.wants_context = False
        self.auditing = False
        # A model may have no wrapper, so that only the calls of its modules show a forward.
        self.finding_models = False
        # An optimizer's `step` is running, and whether that is the script's own code.
        self.updating = self.in_own_update = False

    def enter(self, inside: int) -> None:
        """Set `inside`, and switch the function mode on or off. Other threads change nothing."""
        if get_ident() != self.thread:
            return
        self.inside = inside
        if inside & IN_OPERATION:
            return
        if (mode := self.mode) is None or inside & HIDDEN:
            on = False
        elif self.updating:
            on = self.in_own_update and self.wants_context and not inside
        elif inside:
            on = self.auditing or inside == LOADING
        else:
            on = self.wants_step or self.wants_context or self.auditing
        self.on = on
        self.modules = on or (inside >= TRACED_REPLAY if inside else self.finding_models)
        if not (count := count_function_modes()):
            if on:
                push_function_mode(mode)
        elif count > 1 or function_mode_at(0) is not mode:
            set_function_mode(mode, on)
        elif not on:
            pop_function_mode()

    def is_current(self) -> bool:
        """Whether this is the training thread, and not inside one of its operations."""
        return get_ident() == self.thread and not self.inside & IN_OPERATION

    def unwind(self, finish: Finish | None, error: BaseException, inside: int) -> None:
        """End a patched call that has raised. `inside` is what it began with."""
        try:
            if finish is not None:
                handle(finish, None, error)
        finally:
            if not inside and get_ident() == self.thread:
                handle(self.receiver.call_raised)
            self.enter(inside)

    def close(self) -> None:
        """Stop intercepting. A mode in another thread leaves the stack at its next operation."""
        self.want_nothing()
        self.enter(self.inside)
        self.mode, self.on, self.modules, self.thread, self.inside = None, False, False, 0, 0

    @contextmanager
    def diverted_to(self, receiver: Receiver, *, traced: bool) -> Iterator[None]:
        """Give this thread's events to a replay. Other threads notice nothing."""
        before = self.receiver, self.thread, self.inside, self.on, self.modules
        try:
            self.receiver, self.thread = cast(Receiver, ByThread(receiver, before[0])), get_ident()
            self.enter(HIDDEN | REPLAYING | TRACED_REPLAY * traced)
            yield
        finally:
            self.receiver, self.thread, self.inside, self.on, self.modules = before
            self.enter(self.inside)


ROUTE = Route()


def handle(handler: Callable[..., T], *args: Any) -> T | None:
    """Run the agent's code unseen by modes and tensor subclasses, and absorb its errors."""
    with no_function_modes():
        try:
            if is_profiling():
                handler, args = unprofiled, (handler, *args)
            if count_dispatch_modes() and not ROUTE.receiver.replaying:
                with no_dispatch_modes():
                    return handler(*args)
            return handler(*args)
        except Exception as error:
            absorb(error)
            return None
