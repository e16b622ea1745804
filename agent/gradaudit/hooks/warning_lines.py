"""A warning names the line that it would name without the agent, whose frames lie in between."""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

from gradaudit import sites


def at_the_scripts_line(show: Callable[[warnings.WarningMessage], None]) -> Callable[..., None]:
    @functools.wraps(show)
    def show_at_the_scripts_line(warning: warnings.WarningMessage) -> None:
        if not (sites.is_agent(warning.filename) and _warn_again(warning)):
            show(warning)

    return show_at_the_scripts_line


def _warn_again(warning: warnings.WarningMessage) -> bool:
    """Raise it from the caller's line, so that filters and "once for each line" apply there."""
    named = (warning.filename, warning.lineno)
    outward = itertools.dropwhile(
        lambda frame: (frame.f_code.co_filename, frame.f_lineno) != named, sites.frames()
    )
    for frame in outward:
        if sites.is_agent(frame.f_code.co_filename):
            frame.f_globals.pop("__warningregistry__", None)
        elif frame.f_code.co_name == "handle_torch_function":
            next(outward)  # The function that handed itself over to the agent's mode.
        else:
            names: dict[str, Any] = frame.f_globals
            warnings.warn_explicit(
                warning.message,
                warning.category,
                frame.f_code.co_filename,
                frame.f_lineno,
                names.get("__name__"),
                names.setdefault("__warningregistry__", {}),
            )
            return True
    return False
