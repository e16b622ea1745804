"""Lines of code: which of them are the user's, and how they travel in a finding."""

import contextlib
import functools
import glob
import itertools
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

from gradaudit.notebook import cell_name

if TYPE_CHECKING:
    from gradaudit_protos.v1.ingest_pb2 import Site

_CONTEXT_LINES = 2
_MAX_LINE_LENGTH = 240
_MAX_FRAMES = 24
_AGENT_FOLDER = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# They run the user's code, perhaps as `python -m`, and never compute a tensor themselves.
_LAUNCHERS = frozenset(
    "pytest _pytest pluggy xdist execnet flaky coverage debugpy ipdb IPython ipykernel"
    " ipykernel_launcher.py traitlets tornado papermill hydra submitit fire click typer absl"
    " streamlit memray scalene viztracer pyinstrument line_profiler kernprof.py".split()
)
_SCRIPTS = sysconfig.get_path("scripts") + os.sep


class Line(NamedTuple):
    file: str
    number: int
    function: str
    library: bool


# Innermost first, without the frames of torch, the standard library and the agent.
Stack = tuple[Line, ...]


class Place(NamedTuple):
    stack: Stack = ()
    module: str | None = None


def is_agent(file: str) -> bool:
    return file.startswith(_AGENT_FOLDER)


def is_torch_or_agent(file: str) -> bool:
    torch_file = getattr(sys.modules.get("torch"), "__file__", None) or _AGENT_FOLDER
    return file.startswith((_AGENT_FOLDER, os.path.dirname(torch_file) + os.sep))


@functools.lru_cache(maxsize=4096)
def owner_of(file: str) -> str:
    """`user`, `library`, or `hidden` for code that never explains a fault."""
    if is_torch_or_agent(file):
        return "hidden"
    if package := _installed_package(file):
        main_file = getattr(sys.modules.get("__main__"), "__file__", None) or ""
        if package in _LAUNCHERS or package.startswith("pytest_"):
            return "hidden"
        return "user" if package == _installed_package(main_file) else "library"
    generated = file.startswith("<") and not file.startswith(("<string>", "<stdin>", "<ipython"))
    hidden = generated or file.startswith(_STANDARD_LIBRARY) or "torchinductor_" in file
    # What pip makes for a package's command only calls that package.
    hidden |= file.startswith(_SCRIPTS) and not file.endswith(".py")
    return "hidden" if hidden else "user"


def is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return owner_of(file) == "user" if file else kind.__module__ == "__main__"


def _installed_package(file: str) -> str | None:
    for folder in ("site-packages", "dist-packages"):
        if (inside := file.rpartition(folder + os.sep))[1]:
            return inside[2].partition(os.sep)[0]
    # `pip install --target` fills a folder of any name, which the job then has on its path.
    for folder in filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)):
        start = os.path.join(os.path.abspath(folder), "")
        package = file.removeprefix(start).partition(os.sep)[0]
        if file.startswith(start) and package in _packages_installed_in(start):
            return package
    return None


@functools.cache
def _packages_installed_in(folder: str) -> frozenset[str]:
    names: set[str] = set()
    for record in glob.glob("*.dist-info/RECORD", root_dir=folder):
        with contextlib.suppress(OSError), open(folder + record, errors="replace") as lines:
            names.update(line.partition(",")[0].partition("/")[0] for line in lines)
    return frozenset(names)


def frames(start: FrameType | None = None) -> Iterator[FrameType]:
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def line_of(frame: FrameType) -> Line | None:
    code = frame.f_code
    owner = owner_of(code.co_filename)
    if owner == "hidden":
        return None
    return Line(code.co_filename, frame.f_lineno or 0, code.co_name, owner == "library")


def lines_at(places: Iterable[tuple[str, int, str]]) -> list[Line]:
    """Each is a file, a line's number and a function."""
    shown = ((each, owner_of(each[0])) for each in places)
    return [Line(*each, owner == "library") for each, owner in shown if owner != "hidden"]


def current_stack(start: FrameType | None = None, *, until_user: bool = False) -> Stack:
    lines = []
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if (owner := owner_of(code.co_filename)) != "hidden":
            fields = (code.co_filename, frame.f_lineno or 0, code.co_name, owner == "library")
            lines.append(tuple.__new__(Line, fields))
            if until_user and owner == "user":
                break
        frame = frame.f_back
    return tuple(lines)


def module_of(frame: FrameType, modules: Mapping[int, str]) -> str | None:
    """The path of the module whose method this frame runs. Hooks would miss `.forward()`."""
    if frame.f_code.co_varnames[:1] != ("self",):
        return None
    return modules.get(id(frame.f_locals.get("self")))


def current_place(modules: Mapping[int, str]) -> Place:
    paths = (module_of(frame, modules) for frame in frames())
    return Place(current_stack(), next((path for path in paths if path is not None), None))


def user_line(stack: Stack) -> Line | None:
    """The innermost line of the user's code, or of a library when the user has none there."""
    return next((line for line in stack if not line.library), stack[0] if stack else None)


def from_its_package(file: str) -> str:
    """A library's file, from the name of its package on."""
    if inside := re.search(r".*/(?:site|dist)-packages/(.*)", file):
        return inside[1]
    packages = itertools.takewhile(
        lambda each: os.path.isfile(each / "__init__.py"), Path(file).parents
    )
    outermost = list(packages)[-1:]
    return os.path.relpath(file, outermost[0].parent) if outermost else file


def short(line: Line | None) -> str:
    if line is None:
        return "an unknown line"
    return f"{cell_name(line.file) or os.path.basename(line.file)}:{line.number}"


def to_site(line: Line | None, context: int = _CONTEXT_LINES) -> "Site | None":
    # Not before a model exists: a script may yet choose protobuf's implementation.
    from gradaudit_protos.v1.ingest_pb2 import Site

    if line is None:
        return None
    first = max(1, line.number - context)
    source = linecache.getlines(line.file)[first - 1 : line.number + context]
    return Site(
        file=printable(cell_name(line.file) or line.file),
        line=line.number,
        function=line.function,
        library=line.library,
        source=[printable(text.rstrip()[:_MAX_LINE_LENGTH]) for text in source],
        source_start=first,
    )


def to_sites(stack: Stack) -> "list[Site]":
    return [site for line in stack[:_MAX_FRAMES] if (site := to_site(line, context=0))]


def printable(text: str) -> str:
    """Protobuf refuses the lone surrogates that stand for undecodable bytes."""
    return text.encode(errors="replace").decode()
