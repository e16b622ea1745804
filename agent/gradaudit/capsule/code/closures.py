"""Finding the code of a function that no name leads to: a lambda, a closure or a wrapper.

Trainers put such functions in place of a model's `forward`. Each is known by its place among the
definitions of its file, so a replay runs that code as it is by then.
"""

import builtins
import dis
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from gradaudit.capsule.code.record import checksum_of

# At each level of nesting: a name, which of the definitions of that name, and of how many.
Place = list[tuple[str, int, int]]

# Newer releases of Python compile these into the function around them.
_INLINED = ("<listcomp>", "<dictcomp>", "<setcomp>")


def place_of(code: CodeType) -> Place | None:
    file = _compiled(code.co_filename)
    alike = [
        (place, each)
        for place, each in (_walk(file, []) if file else ())
        if (each.co_name, each.co_firstlineno) == (code.co_name, code.co_firstlineno)
    ]
    if len(alike) > 1:  # Lambdas on one line.
        alike = [(place, each) for place, each in alike if each == code]
    return alike[0][0] if alike else None


def code_at(file: str, place: Sequence[Sequence[Any]]) -> CodeType:
    """Raises `LookupError` if it is gone, or can no longer be told from another."""
    code = _compiled(file)
    for name, index, count in place:
        named = [each for each in (_inner(code) if code else ()) if each.co_name == name]
        if len(named) != count:
            raise LookupError(
                f"{Path(file).name} had {count} of {name} there, and has {len(named)}"
            )
        code = named[index]
    if code is None:
        raise LookupError(f"{file} cannot be read")
    return code


def undefined_names(function: FunctionType) -> list[str]:
    """The global variables that it reads, and that a replay has not defined."""
    names = (e.argval for e in dis.get_instructions(function) if e.opname == "LOAD_GLOBAL")
    return [n for n in names if n not in function.__globals__ and not hasattr(builtins, n)]


def _compiled(file: str) -> CodeType | None:
    return _compile(file, checksum_of(file))


@functools.lru_cache(maxsize=16)
def _compile(file: str, _checksum: int) -> CodeType | None:
    try:
        return compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError):
        return None


def _inner(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _inner(each) if each.co_name in _INLINED else (each,)


def _walk(code: CodeType, place: Place) -> Iterator[tuple[Place, CodeType]]:
    by_name: dict[str, list[CodeType]] = {}
    for each in _inner(code):
        by_name.setdefault(each.co_name, []).append(each)
    for name, named in by_name.items():
        for index, each in enumerate(named):
            yield (here := [*place, (name, index, len(named))]), each
            yield from _walk(each, here)
