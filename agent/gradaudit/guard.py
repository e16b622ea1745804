"""The one place where an error inside the agent stops, so that it never reaches training."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger("gradaudit")


class Errors:
    """Counts the agent's own errors, and logs the first."""

    def __init__(self) -> None:
        self.count = 0
        self.on_first: Callable[[], None] | None = None

    def absorb(self) -> None:
        self.count += 1
        if self.count == 1:
            log.exception("gradaudit: internal error; training goes on, further ones are counted")
            if self.on_first is not None:
                guard(self.on_first)


ERRORS = Errors()


def guard(function: Callable[..., T], *args: Any) -> T | None:
    try:
        return function(*args)
    except Exception:
        ERRORS.absorb()
        return None
