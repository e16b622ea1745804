"""The function of the script's that an operation lies in, so that a capsule can run it edited."""

import dataclasses
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from gradaudit import sites
from gradaudit.record.tape import Entry, FunctionCall, Tape
from gradaudit.tensors import nested

_MAX_ARGUMENT_ITEMS = 32


class LossFunctions:
    """The loop is the frames that called the model. A loss function is what the loop calls next."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        # Holding a frame would keep its tensors alive, and another function may get its address.
        self._loop: dict[int, CodeType] = {}
        self._latest: tuple[tuple[int, int], FunctionCall] | None = None

    def note_loop(self, frame: FrameType | None) -> None:
        self._loop, self._latest = {}, None
        while frame is not None:
            self._loop[id(frame)], frame = frame.f_code, frame.f_back

    def forget_loop(self) -> None:
        self._loop = {}

    def around(self, entry: Entry, start: FrameType) -> FunctionCall | None:
        outermost: FrameType | None = None
        frame: FrameType | None = start if self._loop else None
        while frame is not None:
            if sites.owner_of(frame.f_code.co_filename) == "user":
                if self._loop.get(id(frame)) is frame.f_code:
                    break
                outermost = frame
            frame = frame.f_back
        if frame is None or outermost is None:
            self._latest = None
            return None
        key = (id(outermost.f_code), frame.f_lasti)
        if self._latest is None or self._latest[0] != key:
            code, values = outermost.f_code, outermost.f_locals
            names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            arguments = {name: _small(values.get(name)) for name in names if name != "self"}
            taken = self._tape.take_in(entry, arguments, "")
            self._latest = (key, FunctionCall(code.co_filename, code.co_name, taken))
        return self._latest[1]


def _small(argument: Any) -> Any:
    """A loss function may be handed the whole dataset or trainer, which is no part of the step."""
    if isinstance(argument, list | tuple | dict) and len(argument) > _MAX_ARGUMENT_ITEMS:
        return None
    plain = isinstance(argument, Tensor | list | tuple | dict) or dataclasses.is_dataclass(argument)
    return argument if plain or not nested.find(argument, depth=3) else None
