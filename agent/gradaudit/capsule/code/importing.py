"""Importing the user's modules from a checkout as they are now, and seeing which code runs."""

import importlib
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from gradaudit import sites
from gradaudit.capsule.code.checkout import Checkout
from gradaudit.capsule.code.record import is_users_module, loaded_modules


class _UncachedLoader(SourceFileLoader):
    """Python takes cached bytecode for current after an edit of equal length within a second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _Finder:
    def __init__(self, checkout: Checkout) -> None:
        self._checkout = checkout

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = (each for each in sys.meta_path if each is not self)
        specs = (f.find_spec(name, path, target) for f in finders if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or spec.origin is None or not is_users_module(name, spec.origin):
            return spec
        if self._checkout.is_of_another_clone(Path(spec.origin)):
            raise ImportError(
                f"{name} is not in {self._checkout.root}, and {spec.origin} is another clone's",
                name=name,
            )
        if type(spec.loader) is SourceFileLoader:
            spec.loader = _UncachedLoader(name, spec.origin)
        return spec


@contextmanager
def importing_from(checkout: Checkout, modules: Collection[str]) -> Iterator[None]:
    """Inside it, imports of the user's modules read the checkout's files afresh.

    `modules` are the user's modules in the job, of which this process may hold another version.
    """
    roots = (checkout.root, checkout.old_root)

    def is_the_projects(name: str, file: str) -> bool:
        inside = name in modules or any(map(Path(file).is_relative_to, roots))
        return inside and name != "__main__" and is_users_module(name, file)

    def take_out() -> dict[str, ModuleType]:
        names = [name for name, file in loaded_modules() if is_the_projects(name, file)]
        # A package without an `__init__.py` has no file, and remembers its modules all the same.
        packages = {name.rsplit(".", n)[0] for name in names for n in range(name.count(".") + 1)}
        return {name: sys.modules.pop(name) for name in packages if name in sys.modules}

    finder, before, path, arguments = _Finder(checkout), take_out(), sys.path[:], sys.argv
    sys.path[:0] = checkout.import_path
    sys.meta_path.insert(0, finder)
    sys.argv = [str(checkout.script)]
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        take_out()
        sys.modules.update(before)
        sys.path[:], sys.argv = path, arguments


class CallLog:
    """The user's functions that are called while it is entered, and where an error last arose."""

    def __init__(self) -> None:
        # The file and the first line of each.
        self.called: set[tuple[str, int]] = set()
        # The installed files that hold a forward which was called.
        self.libraries: set[str] = set()
        self.raised_at: tuple[str, int] | None = None
        self._error: BaseException | None = None

    def __enter__(self) -> "CallLog":
        self._before = sys.gettrace()
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *exception: object) -> None:
        sys.settrace(self._before)
        self._error = None

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        code = frame.f_code
        if (owner := sites.owner_of(code.co_filename)) != "user":
            if owner == "library" and "forward" in code.co_name:
                self.libraries.add(code.co_filename)
            return None
        self.called.add((os.path.normpath(code.co_filename), code.co_firstlineno))
        frame.f_trace_lines = False
        return self._in_frame

    def _in_frame(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and argument[1] is not self._error:
            self._error, self.raised_at = argument[1], (frame.f_code.co_filename, frame.f_lineno)
        return self._in_frame
