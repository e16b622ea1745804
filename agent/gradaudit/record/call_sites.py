"""The lines that an intercepted call came from, found with no walk of the whole stack."""

import dataclasses
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from gradaudit import sites
from gradaudit.record.entries import FunctionCall
from gradaudit.sites import Stack, owner_of
from gradaudit.tensors import nested

_MOST_SITES = 8192
# A site's outer frames are compared on its first visits, and then on one in so many.
_CHECKS = 61
_MAX_ARGUMENT_ITEMS = 32


class _Site:
    stack: Stack = ()
    visits = 0
    # It has been reached from different outer frames, so each visit must look at them.
    varies = False

    def __init__(self, codes: list[CodeType]) -> None:
        # They are held so that their ids stay theirs.
        self.codes = codes


class CallSites:
    """A site is known by its frames up to the user's innermost line, and the one that called that.

    So the line that a fault names is always the call's own. The frames further out are remembered.
    """

    def __init__(self) -> None:
        self._sites: dict[tuple[int, ...], _Site] = {}

    def stack(self) -> Stack:
        frame: FrameType | None = sys._getframe(1)
        key: tuple[int, ...] = ()
        owner = ""
        while frame is not None:
            code, inner = frame.f_code, owner
            owner = owner_of(code.co_filename)
            if owner != "hidden" or inner == "user":
                key += (id(code), frame.f_lasti)
                if inner == "user":
                    break
            frame = frame.f_back
        if (site := self._sites.get(key)) is None:
            if len(self._sites) >= _MOST_SITES:
                self._sites.clear()
            site = self._sites[key] = _Site([each.f_code for each in sites.frames()])
        if site.varies or site.visits < _CHECKS or not site.visits % _CHECKS:
            if (stack := sites.current_stack()) != site.stack:
                site.varies, site.stack = site.visits > 0, stack
        site.visits += 1
        return site.stack


class LossFunctions:
    """Finds the script's function that an operation lies in, so that a capsule can run it edited.

    The loop is the frames that called the model. A loss function is what the loop calls next.
    """

    def __init__(self) -> None:
        # The stack of the model's latest call.
        self.loop: Stack = ()
        self.latest: tuple[tuple[int, int], FunctionCall] | None = None

    def around(self, stack: Stack, take_in: Callable[[Any], Any]) -> FunctionCall | None:
        """`take_in` puts slots in place of the tensors among a new call's arguments."""
        shared = 0
        for own, loops in zip(reversed(stack), reversed(self.loop), strict=False):
            if (own.file, own.function) != (loops.file, loops.function):
                break
            shared += 1
            if own.number != loops.number:
                break
        depth = [line.library for line in stack[: len(stack) - shared]].count(False)
        if not depth or all(line.library for line in stack[len(stack) - shared :]):
            self.latest = None
            return None
        frame = sys._getframe(1)
        while frame.f_back and (depth := depth - (owner_of(frame.f_code.co_filename) == "user")):
            frame = frame.f_back
        caller, code = frame.f_back or frame, frame.f_code
        while caller.f_back and owner_of(caller.f_code.co_filename) != "user":
            caller = caller.f_back
        if self.latest is None or self.latest[0] != (id(code), caller.f_lasti):
            values, names = frame.f_locals, code.co_varnames
            names = names[: code.co_argcount + code.co_kwonlyargcount]
            arguments = {name: _small(values.get(name)) for name in names if name != "self"}
            call = FunctionCall(code.co_filename, code.co_name, take_in(arguments))
            self.latest = ((id(code), caller.f_lasti), call)
        return self.latest[1]


def _small(argument: Any) -> Any:
    """A loss function may be handed the whole dataset or trainer, which is no part of the step."""
    if isinstance(argument, list | tuple | dict) and len(argument) > _MAX_ARGUMENT_ITEMS:
        return None
    plain = isinstance(argument, Tensor | list | tuple | dict) or dataclasses.is_dataclass(argument)
    return argument if plain or not nested.find(argument, depth=3) else None
