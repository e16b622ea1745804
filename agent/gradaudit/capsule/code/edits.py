"""What has been edited since the fault, and which of those edits a replay puts to the test."""

import ast
import importlib.util
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradaudit.capsule.code.checkout import Checkout
from gradaudit.capsule.code.outline import (
    CLASS,
    DEFAULT,
    FUNCTION,
    TOP_LEVEL,
    VALUE,
    Outline,
    Part,
    first_line,
    outline_of,
)
from gradaudit.capsule.code.record import checksum_of
from gradaudit.capsule.errors import CapsuleError


@dataclass(frozen=True, slots=True)
class Edit:
    file: Path
    what: str
    line: int = 0
    # None for a part that was removed, and for a file that is compared as a whole.
    part: Part | None = None
    added: bool = False


@dataclass(slots=True)
class Coverage:
    """An edit is in both lists if the replay ran it, and code that it left out uses it too."""

    tested: list[Edit] = field(default_factory=list)
    untested: list[Edit] = field(default_factory=list)


class Edits:
    """Raises `CapsuleError` if an edited file is no longer Python."""

    def __init__(self, record: Mapping[str, Any] | None, checkout: Checkout) -> None:
        # A capsule of release 0.1 has no record.
        self.known = record is not None
        self.all: list[Edit] = []
        self.changed_files: set[Path] = set()
        self._checkout = checkout
        self._outlines: dict[Path, Outline] = {}
        self._libraries: list[str] = []
        if record is None:
            if checkout.script.is_file():
                parse(checkout.script, checkout)
            return
        files = {checkout.locate(file): facts for file, facts in record["files"].items()}
        files = {file: facts for file, facts in files.items() if file.is_file()}
        self.changed_files = {f for f, then in files.items() if checksum_of(f) != then["checksum"]}
        for file, then in files.items() if self.changed_files else ():
            if then["parts"] or file in self.changed_files:
                self._outlines[file] = outline_of(parse(file, checkout))
            if file in self.changed_files:
                self.all += _compare(file, then["parts"], self._outlines[file])
        for name, checksum in record["settings"].items():
            if checksum_of(file := checkout.locate(name)) not in (0, checksum):
                self.all.append(Edit(file, "the settings"))
        self._libraries = [
            name for name, then in record["libraries"].items() if _differs(name, then)
        ]

    def describe(self, edit: Edit) -> str:
        return (
            f"{edit.what} ({self._checkout.show(edit.file)}{f':{edit.line}' if edit.line else ''})"
        )

    def affect(self, names: Iterable[str]) -> bool:
        """Whether an edit touches what these names mean, or anything that they draw on."""
        reached = self._drawn_on(set(names), (FUNCTION, DEFAULT, CLASS, VALUE))
        return any(e.part is None or _name(e.part) in reached for e in self.all)

    def touch(self, file: Path, statement: ast.stmt) -> bool:
        lines = range(first_line(statement), (statement.end_lineno or 0) + 1)
        return any(edit.file == file and edit.line in lines for edit in self.all)

    def changed_defaults(self, function: str) -> list[Part]:
        defaults = (e.part for e in self.all if e.part and e.part.kind == DEFAULT)
        return [part for part in defaults if _name(part) == function]

    def may_be_passed(self, default: Part) -> bool:
        """Whether some call of its function may give this argument, which outranks the default."""
        assert default.owner is not None
        function: Any = default.owner.node
        positional = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
        trees = (next(iter(outline.values())).node for outline in self._outlines.values())
        calls = [
            node
            for tree in trees
            for node in ast.walk(tree)
            if isinstance(node, ast.Call)
            and ast.unparse(node.func).rpartition(".")[2] == function.name
        ]
        return not calls or any(
            default.name in positional[: len(call.args)]
            or any(isinstance(each, ast.Starred) for each in call.args)
            or any(each.arg in (None, default.name) for each in call.keywords)
            for call in calls
        )

    def coverage(
        self,
        called: Collection[tuple[str, int]],
        skipped_lines: Collection[int],
        overruled: Collection[Part],
    ) -> Coverage:
        """Judge by the file and first line of each function that the step called.

        `skipped_lines` are the script's statements that were not run, and `overruled` the defaults
        in whose place a recorded argument was given.
        """
        ran = {
            id(part)
            for file, outline in self._outlines.items()
            for part in outline.values()
            if part.kind == FUNCTION and (str(file), first_line(part.node)) in called
        }
        used: set[str] = set()
        used_elsewhere: set[str] = set()
        for part in self._parts():
            if part.kind in (FUNCTION, DEFAULT, TOP_LEVEL):
                in_step = id(part.owner if part.kind == DEFAULT else part) in ran
                (used if in_step else used_elsewhere).update(part.mentions)
        used = self._drawn_on(used, (VALUE,))
        # A constant may be the result of a function that ran on import.
        values = (part for part in self._parts() if part.kind == VALUE and part.name in used)
        on_import = self._drawn_on({n for part in values for n in part.mentions}, (FUNCTION, VALUE))
        used_elsewhere = self._drawn_on(used_elsewhere, (VALUE,))
        named = used | used_elsewhere | {n for part in self._parts() for n in part.mentions}

        def judge(edit: Edit, part: Part) -> tuple[bool, bool]:
            in_script = edit.file == self._checkout.script
            if part.kind == TOP_LEVEL:
                return not in_script, True
            if part.kind == CLASS:
                return True, not edit.added
            if part.kind == VALUE:
                if in_script and not part.in_class and edit.line in skipped_lines:
                    return False, True
                # An object that was built from the class has its own, saved value of a field.
                is_field = part.in_class and isinstance(part.node, ast.AnnAssign)
                new = edit.added and not part.in_class
                return part.name in used, is_field or (part.name in used_elsewhere and not new)
            function = part.owner if part.kind == DEFAULT and part.owner else part
            # A closure is rebuilt with the defaults that it had.
            of_closure = part.kind == DEFAULT and function.owner and not function.in_class
            if of_closure or any(part is each for each in overruled):
                return False, True
            if id(function) in ran:
                return True, False
            inside = range(first_line(function.node), getattr(function.node, "end_lineno", 0) + 1)
            encloses = any(file == str(edit.file) and line in inside for file, line in called)
            unused = function.owner is None and function.name not in named
            return encloses or function.name in on_import, not unused

        coverage = Coverage()
        for edit in self.all:
            tested, untested = judge(edit, edit.part) if edit.part else (True, True)
            coverage.tested += [edit] * tested
            coverage.untested += [edit] * untested
        coverage.tested += [Edit(Path(name), "the library") for name in self._libraries]
        return coverage

    def _parts(self) -> Iterable[Part]:
        return (part for outline in self._outlines.values() for part in outline.values())

    def _drawn_on(self, names: set[str], kinds: Collection[str]) -> set[str]:
        """`names`, and all that parts of these kinds lead to. Equal names are not told apart."""
        mentions: dict[str, set[str]] = {}
        for part in self._parts():
            if part.kind in kinds:
                mentions.setdefault(_name(part), set()).update(part.mentions)
        return reachable(names, mentions)


def reachable(names: Iterable[str], mentions: Mapping[str, set[str]]) -> set[str]:
    found, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += mentions.get(name, ())
    return found


def parse(file: Path, checkout: Checkout) -> ast.Module:
    try:
        source = file.read_bytes()
        # The parser lets some errors by, such as a `return` outside a function.
        compile(source, str(file), "exec", dont_inherit=True)
        return ast.parse(source, str(file))
    except (SyntaxError, ValueError) as error:
        where = f"{checkout.show(file)}:{getattr(error, 'lineno', None) or 1}"
        reason = getattr(error, "msg", error)
        raise CapsuleError(f"{type(error).__name__}: {reason} ({where})") from None
    except OSError as error:
        raise CapsuleError(f"cannot read {file}: {error.strerror}") from None


def _compare(file: Path, then: Mapping[str, list[int]] | None, now: Outline) -> list[Edit]:
    if not then:
        return [Edit(file, "the file")]
    edits = []
    for key, part in now.items():
        old = then.get(key)
        in_new_class = part.owner is not None and f"{CLASS} {part.owner.path}" not in then
        if old == part.checksums or (part.in_class and in_new_class):
            continue
        pairs = enumerate(zip(old or (), part.checksums, strict=False))
        index = next((i for i, (a, b) in pairs if a != b), len(old or ()))
        line = part.lines[min(index, len(part.lines) - 1)] if part.lines else 0
        edits.append(Edit(file, _title(part), line, part, added=old is None))
    for key in sorted(then.keys() - now.keys()):
        # Whoever used any other name that is gone has been edited too, or fails.
        kind, _, path = key.rstrip("'").partition(" ")
        if kind in (FUNCTION, VALUE) and f"{CLASS} {path.rpartition('.')[0]}" in now:
            edits.append(Edit(file, f"the removal of {path}"))
    return edits


def _title(part: Part) -> str:
    if part.kind == DEFAULT and part.owner is not None:
        return f"the default of {part.name} in {part.owner.path}"
    return "the top level" if part.kind == TOP_LEVEL else part.path


def _name(part: Part) -> str:
    """The name by which other code reaches it."""
    return part.owner.name if part.kind == DEFAULT and part.owner else part.name


def _differs(module: str, checksum: int) -> bool:
    """Found without importing it, since an import of its package may be slow or fail."""
    package, *inner = module.split(".")
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return False
    if spec is None or spec.origin is None:
        return False
    path = Path(spec.origin).parent.joinpath(*inner)
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return checksum_of(file if inner else spec.origin) not in (0, checksum)
