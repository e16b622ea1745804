"""Whether an accelerator is capturing a graph, which reading any value would invalidate."""

import functools
from collections.abc import Callable
from typing import Any

from gradaudit.hooks.events import Reaction
from gradaudit.hooks.route import ROUTE


class Captures:
    def __init__(self) -> None:
        self.under_way: set[int] = set()
        # Compiled code may then return memory that its next call overwrites.
        self.any_so_far = False

    def begins(self, args: Any, kwargs: Any) -> Reaction:
        ROUTE.receiver.capture_begins(args, kwargs)
        self.any_so_far = True
        return lambda _result, error: None if error else self.under_way.add(id(args[0]))

    def ends(self, args: Any, kwargs: Any) -> Reaction:
        return lambda _result, _error: self.under_way.discard(id(args[0]))


CAPTURES = Captures()
in_graph_capture: Callable[[], bool] = functools.partial(bool, CAPTURES.under_way)
