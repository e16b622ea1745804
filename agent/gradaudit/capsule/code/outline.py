"""A Python file as named parts with checksums, which layout, comments and printing leave alone."""

import ast
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

FUNCTION, DEFAULT, CLASS, VALUE, TOP_LEVEL = "function", "default", "class", "value", "top level"

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")
_WITHOUT_EFFECT = ("annotation", "returns", "type_comment", "kind", "ctx")
_LOGGERS = ("log", "logger", "logging", "_logger", "warnings")


@dataclass(slots=True)
class Part:
    """A function, one default of its arguments, a class's head, a name's value, or the rest."""

    kind: str
    # `Pool.forward`, `Pool.__init__(eps)`, `Pool`, `EPS` and the empty string, in that order.
    path: str
    name: str
    # The function or class that it lies in.
    owner: "Part | None"
    node: ast.AST
    statements: list[ast.AST] = field(default_factory=list)
    # One of each for every statement.
    checksums: list[int] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    # The variables and attributes that it names.
    mentions: set[str] = field(default_factory=set)

    @property
    def in_class(self) -> bool:
        return self.owner is not None and self.owner.kind == CLASS

    def add(self, node: ast.AST, facts: Any, depth: int = 0) -> None:
        self.statements.append(node)
        self.checksums.append(zlib.crc32(ascii((depth, self._canonical(facts))).encode()))
        self.lines.append(getattr(node, "lineno", 0) or getattr(self.node, "lineno", 1))

    def _canonical(self, value: Any) -> Any:
        """Unlike `ast.dump`, it is the same in every release of Python."""
        if isinstance(value, list | tuple):
            return [self._canonical(each) for each in value]
        if not isinstance(value, ast.AST):
            return value
        if isinstance(value, ast.Name | ast.Attribute):
            self.mentions.add(value.id if isinstance(value, ast.Name) else value.attr)
        return [type(value).__name__, *self._canonical(_fields(value))]


# By a key that is unique in the file.
Outline = dict[str, Part]


def outline_of(tree: ast.Module) -> Outline:
    outline: Outline = {}
    rest = _new_part(outline, Part(TOP_LEVEL, "", "", None, tree))
    _add_namespace(outline, tree.body, None, rest)
    return outline


def bound_names(statement: ast.stmt) -> list[str]:
    """What an assignment or an import defines. Empty for any other statement."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [each.asname or each.name.partition(".")[0] for each in statement.names]
    if isinstance(statement, ast.Try) and not has_call(statement):
        inner = (each for each in ast.walk(statement) if isinstance(each, ast.stmt))
        return [
            name for each in inner if not isinstance(each, ast.Try) for name in bound_names(each)
        ]
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        names = (each for each in ast.walk(statement) if isinstance(each, ast.Name))
        return [each.id for each in names if isinstance(each.ctx, ast.Store)]
    return []


def has_call(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Call) for each in ast.walk(node))


def first_line(node: ast.AST) -> int:
    """Where Python says that a function begins, which is at its first decorator."""
    return min(getattr(each, "lineno", 1) for each in (node, *getattr(node, "decorator_list", ())))


def _new_part(outline: Outline, part: Part) -> Part:
    key = f"{part.kind} {part.path}"
    while key in outline:  # A property's setter, or another branch's definition.
        key += "'"
    outline[key] = part
    return part


def _path(owner: Part | None, name: str) -> str:
    return f"{owner.path}.{name}" if owner else name


def _add_namespace(outline: Outline, body: list[ast.stmt], owner: Part | None, rest: Part) -> None:
    """The body of a file or of a class, where each name's value is a part of its own."""
    for statement in body:
        names = bound_names(statement)
        if not names and not isinstance(statement, ast.Raise):
            _add_block(outline, [statement], rest, owner)
        for index, name in enumerate(names):
            path = _path(owner, name)
            part = outline.setdefault(f"{VALUE} {path}", Part(VALUE, path, name, owner, statement))
            if isinstance(statement, ast.Import | ast.ImportFrom):
                source = getattr(statement, "module", None), getattr(statement, "level", 0)
                part.add(statement, (*source, statement.names[index].name))
                part.mentions.add(statement.names[index].name)
            else:
                part.add(statement, statement)


def _add_block(
    outline: Outline, body: Iterable[ast.AST], part: Part, owner: Part | None, depth: int = 0
) -> None:
    for statement in body:
        if isinstance(statement, _DEFINITIONS):
            _add_definition(outline, statement, owner)
        elif not _only_talks(statement):
            head = [(name, value) for name, value in _fields(statement) if name not in _BLOCKS]
            part.add(statement, (type(statement).__name__, head), depth)
            for branch, name in enumerate(_BLOCKS, 1):
                inner = getattr(statement, name, ())
                _add_block(outline, inner, part, owner, (len(_BLOCKS) + 1) * depth + branch)


def _add_definition(
    outline: Outline,
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef,
    owner: Part | None,
) -> None:
    kind = CLASS if isinstance(node, ast.ClassDef) else FUNCTION
    part = _new_part(outline, Part(kind, _path(owner, node.name), node.name, owner, node))
    if isinstance(node, ast.ClassDef):
        part.add(node, (node.decorator_list, node.bases, node.keywords))
        _add_namespace(outline, node.body, part, part)
        return
    arguments = (each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg))
    part.add(node, (node.decorator_list, list(arguments)))
    _add_block(outline, node.body, part, part)
    for name, value in _defaults(node.args):
        _new_part(outline, Part(DEFAULT, f"{part.path}({name})", name, part, value)).add(
            value, value
        )


def _defaults(arguments: ast.arguments) -> Iterator[tuple[str, ast.expr]]:
    positional = reversed([*arguments.posonlyargs, *arguments.args])
    pairs = (
        *zip(positional, reversed(arguments.defaults), strict=False),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    )
    return ((argument.arg, value) for argument, value in pairs if value is not None)


def _fields(node: ast.AST) -> list[tuple[str, Any]]:
    return [
        (name, value)
        for name, value in ast.iter_fields(node)
        if name not in _WITHOUT_EFFECT and value is not None and value != []
    ]


def _only_talks(statement: ast.AST) -> bool:
    """A docstring, `pass`, a print or a line for a log, also behind a condition."""
    if isinstance(statement, ast.If):
        return all(map(_only_talks, (*statement.body, *statement.orelse)))
    if not isinstance(statement, ast.Expr):
        return isinstance(statement, ast.Pass)
    match statement.value:
        case ast.Constant() | ast.Call(func=ast.Name(id="print")):
            return True
        case ast.Call(func=ast.Attribute(value=ast.Name(id=owner))):
            return owner.lower() in _LOGGERS
    return False
