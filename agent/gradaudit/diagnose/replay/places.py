"""The module that a recorded operation ran in, where the script called a method directly."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Iterable

from gradaudit.model.backend import Backend
from gradaudit.sites import Line, Stack


class MethodPlaces:
    """The record has lines and no frames, so of two modules of one class it cannot tell which."""

    def __init__(self, models: Iterable[Backend]) -> None:
        # By class, the path of each of its modules.
        self._paths: dict[type, dict[int, str]] = defaultdict(dict)
        plain = (each for each in models if each.is_known_by_its_modules)
        for network in (model.network for model in plain):
            paths = network.module_paths()
            for module in network.modules():
                self._paths[type(module)][id(module)] = paths[id(module)]

    def module_at(self, stack: Stack) -> str | None:
        for line in stack:
            kinds = (kind for kind in self._paths if _is_method(line, kind))
            if paths := [path for kind in kinds for path in self._paths[kind].values()]:
                return paths[0] if len(paths) == 1 else None
        return None


@functools.lru_cache(maxsize=4096)
def _is_method(line: Line, kind: type) -> bool:
    for method in (vars(each).get(line.function) for each in kind.__mro__):
        code = getattr(inspect.unwrap(method), "__code__", None) if callable(method) else None
        if code is not None and code.co_filename == line.file:
            if any(number == line.number for _, _, number in code.co_lines()):
                return True
    return False
