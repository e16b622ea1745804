"""The line that built each parameter and optimizer, noted as it is built."""

import itertools
from typing import NamedTuple

from gradaudit import sites
from gradaudit.hooks.route import ROUTE

_REMEMBERED = 200_000


class Built(NamedTuple):
    moment: int
    line: sites.Line | None
    # The line outside the script's constructors, such as `model = Net()`.
    caller: sites.Line | None = None


# By id. A newer parameter at the same address replaces the entry, so none is ever wrong.
_built: dict[int, Built] = {}
_moments = itertools.count()
# The moment at which the latest one was built.
latest = -1


def now() -> int:
    return next(_moments)


def note(parameter: object) -> None:
    global latest
    if not ROUTE.receiver.replaying:
        if len(_built) >= _REMEMBERED:
            _built.clear()
        stack = sites.current_stack()
        caller = line = sites.user_line(stack)
        for each in reversed(stack):
            if not each.library:
                if each.function == "__init__":
                    break
                caller = each
        _built[id(parameter)] = Built(latest := now(), line, caller)


def of(parameter: object) -> Built:
    return _built.get(id(parameter), Built(-1, None))
