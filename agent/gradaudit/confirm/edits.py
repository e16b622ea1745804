"""What has been edited since the fault, and which of the user's code has run."""

import contextlib
import functools
import os
import sys
from collections.abc import Collection
from types import CodeType, FrameType
from typing import Any

from gradaudit import notebook, sites
from gradaudit.capsule.folder import SHARD_SUFFIX, SUFFIX
from gradaudit.capsule.start import code
from gradaudit.capsule.start.contents import Code, Start
from gradaudit.confirm.account import Account
from gradaudit.torch_internals.compiler import has_compiled, never_compile


class Edits:
    def __init__(self, start: Start, read: Collection[str], began: float) -> None:
        """`read` comes to hold the files that the script opens, from the time that it `began`."""
        self._began = began
        self._then, self._time, self._read = start["code"], start["time"], read
        self._lines = set(self._then["lines"].tolist())
        self._described: tuple[int, Code, set[int]] | None = None

    def is_new(self, stack: sites.Stack) -> bool:
        """Whether a call passes through a line that the job did not have."""
        lines = code.within(self._then["loop"], stack)
        return any(self._is_new(line.file, line.number) for line in lines)

    def has_new_lines(self, function: CodeType) -> bool:
        numbers = {number for _, _, number in function.co_lines() if number}
        return any(self._is_new(function.co_filename, each) for each in numbers)

    def _is_new(self, file: str, number: int) -> bool:
        known = sites.owner_of(file) == "user" or file in self._library_files
        found = code.line_checksum(file, number)
        return known and found not in self._lines and found != code.checksum("")

    @functools.cached_property
    def _library_files(self) -> set[str]:
        modules = filter(None, map(sys.modules.get, self._then["libraries"]))
        return {vars(each).get("__file__", "") for each in modules}

    def is_gone(self, line: int) -> bool:
        return line not in self._now()[2]

    def any(self) -> bool:
        """In the code, the arguments, a library's version, the environment or a file."""
        then, now = self._then, self._now()[1]
        return (
            not set(now["files"]) <= set(then["files"])
            or (now["arguments"], now["environment"]) != (then["arguments"], then["environment"])
            or any(then["libraries"].get(n, x) != x for n, x in now["libraries"].items())
            or any(then["versions"].get(n, x) != x for n, x in now["versions"].items())
            or any(map(self._was_written_since, list(self._read)))
        )

    def _was_written_since(self, file: str) -> bool:
        ours = file.endswith((".py", SUFFIX, SHARD_SUFFIX))
        with contextlib.suppress(OSError):
            written = self._time < os.path.getmtime(file) < self._began
            return written and not ours and sites.owner_of(file) == "user"
        return False

    def _now(self) -> tuple[int, Code, set[int]]:
        loaded = len(sys.modules) + len(notebook.cell_files())
        if self._described is None or self._described[0] != loaded:
            now = code.describe([], (), self._then["libraries"])
            self._described = (loaded, now, set(now["lines"].tolist()))
        return self._described


class Coverage:
    """The functions that run while the batch is made, and those that run on it."""

    def __init__(self, start: Start, edits: Edits) -> None:
        self._edits = edits
        self._fault = start["code"]["fault"]
        self._names = {name for name, _, _ in self._fault}
        self._before: set[CodeType] = set()
        self._in_step: set[CodeType] = set()
        self._running = self._before
        self._lines: set[tuple[str, int]] = set()

    def begin(self) -> None:
        """The model is built, so what runs from now on makes the batch."""
        if sys.gettrace() is None:
            sys.settrace(self._on_call)

    def step_begins(self) -> None:
        if self._running is self._before:
            self._before -= {frame.f_code for frame in sites.frames()}
            self._running = self._in_step

    def batch_is_the_scripts_own(self) -> None:
        """So every edit in the making of it counts."""
        self._before = set()

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        function = frame.f_code
        if (owner := sites.owner_of(function.co_filename)) == "hidden":
            return None
        followed = function.co_name in self._names and self._running is self._in_step
        if owner == "user" or followed:
            self._running.add(function)
        return self._on_line if followed else None

    def _on_line(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        self._lines.add((frame.f_code.co_filename, frame.f_lineno))
        return self._on_line

    def settle(self, account: Account) -> None:
        sys.settrace(None)
        for function in sorted(self._before - self._in_step, key=lambda each: each.co_name):
            if function.co_name not in ("__init__", "<module>"):
                if self._edits.has_new_lines(function):
                    account.hidden_edits.append(f"what {function.co_name} makes")
        ran = {code.line_checksum(*each) for each in self._lines}
        for name, line, place in () if has_compiled() else self._fault:
            if line in ran:
                account.shown.add(f"line {line}")
            elif not account.differences and self._has_passed_over(name, line):
                account.doubt(f"it did not run the line that failed ({place})", f"line {line}")

    def _has_passed_over(self, name: str, line: int) -> bool:
        """Whether a function has run as it was, and has left that line of its own out."""
        for function in (each for each in self._in_step if each.co_name == name):
            numbers = (number for _, _, number in function.co_lines() if number)
            if line in (code.line_checksum(function.co_filename, each) for each in numbers):
                return not self._edits.has_new_lines(function)
        return False


never_compile(Coverage._on_call, nor_callees=True)
never_compile(Coverage._on_line, nor_callees=True)
