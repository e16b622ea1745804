"""Loading the definitions of a training script without starting to train."""

import __future__

import ast
import contextlib
import importlib
import io
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from gradaudit import sites
from gradaudit.capsule.code.checkout import Checkout
from gradaudit.capsule.code.edits import Edits, parse, reachable
from gradaudit.capsule.code.outline import bound_names, has_call
from gradaudit.capsule.errors import CANNOT_HOLD, CapsuleError, NotInCapsule

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign)
_MAIN = ("__main__", "__mp_main__")


class Scripts:
    """Finds functions and classes by name. Raises `CapsuleError` for edited code that fails."""

    def __init__(self, checkout: Checkout, edits: Edits, record: Mapping[str, Any] | None) -> None:
        self.checkout = checkout
        self.edits = edits
        # What the job had computed for the script's global variables.
        self.variables: Mapping[str, Any] = {}
        # The lines of the script's statements that were not run, or that failed.
        self.skipped_lines: set[int] = set()
        # Why each name could not be defined.
        self.failures: dict[str, str] = {}
        # The names that those statements would have defined.
        self._left_out: set[str] = set()
        self._put_back: Mapping[str, Any] = {}
        # Assignments that run only if the step needs their names, since a call may do anything.
        self._waiting: list[ast.stmt] = []
        self._package = record["package"] if record else ""
        self._modules = {file: name for name, file in (record["modules"] if record else {}).items()}
        self._loaded: dict[Path, tuple[ModuleType, ast.Module]] = {}

    @property
    def files(self) -> list[Path]:
        return list(self._loaded)

    def find(self, module: str, name: str, file: str) -> Any:
        """Raises `LookupError` with the reason if it is gone, or cannot be imported."""
        if module in _MAIN or (file and "<locals>" in name):
            return self.find_in_file(file, name)
        if "<locals>" in name:
            raise LookupError(f"{CANNOT_HOLD} it")
        return self._member(self._import(module), name.split("."))

    def module(self, name: str, file: str) -> ModuleType:
        return self._load(self._path_of(file))[0] if name in _MAIN else self._import(name)

    def find_in_file(self, file: str, name: str) -> Any:
        path = self._path_of(file)
        parts = name.rpartition("<locals>.")[2].split(".")
        module_name = self._modules.get(file, "__main__")
        if module_name in _MAIN or path == self.checkout.script:
            module, tree = self._load(path)
            self._run_waiting(module, tree, parts[0])
        else:
            module, tree = self._import(module_name), parse(path, self.checkout)
        for body in () if hasattr(module, parts[0]) else _inner_blocks(tree):
            if any(isinstance(each, _DEFINITIONS) and each.name == parts[0] for each in body):
                self._define(body, module, guarded=False, inner=True)
        return self._member(module, parts)

    def put_back(self, variables: Mapping[str, Any]) -> None:
        """Give the script the job's own modules, in place of any that it would build afresh."""
        self.variables = {**self.variables, **variables}
        self._put_back = variables
        if self.checkout.script in self._loaded:
            self._override(*self._loaded[self.checkout.script])

    def _override(self, module: ModuleType, tree: ast.Module) -> None:
        vars(module).update(self._put_back)
        overridden = (each for each in tree.body if self._put_back.keys() & bound_names(each))
        self.skipped_lines.update(each.lineno for each in overridden)

    def load_if_edited(self) -> None:
        """A script that no longer imports is no fix, even where the step needs none of it."""
        if self.checkout.script in self.edits.changed_files:
            self._load(self._path_of(""))

    def describe(self, error: BaseException) -> str:
        """The error, with the innermost line of the user's that it passed."""
        lines = [(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]
        text = str(error)
        if isinstance(error, SyntaxError) and error.filename:
            lines.append((error.filename, error.lineno or 1))
            text = error.msg
        own = [line for line in lines if sites.owner_of(line[0]) == "user"]
        where = f" ({self.checkout.show(own[-1][0])}:{own[-1][1]})" if own else ""
        return f"{type(error).__name__}: {text}{where}"

    def _path_of(self, file: str) -> Path:
        path = self.checkout.locate(file) if file else self.checkout.script
        error = NotInCapsule if path == self.checkout.script else LookupError
        if not path.is_file():
            raise error(f"there is no {path}; name the folder of the code with --code")
        if not self.checkout.may_run(path):
            raise error(
                f"{path} is not run, since the capsule is not from a job of yours; to run it,"
                " name its folder with --code"
            )
        return path

    def _import(self, module: str) -> ModuleType:
        try:
            return importlib.import_module(module)
        except (Exception, SystemExit) as error:  # It is the user's code.
            if self._is_from_an_edit(error):
                raise CapsuleError(self.describe(error)) from None
            raise LookupError(self.describe(error)) from None

    def _member(self, module: ModuleType, names: list[str]) -> Any:
        found: Any = module
        try:
            for name in names:
                found = getattr(found, name)
        except (AttributeError, ImportError):
            file = self.checkout.show(getattr(module, "__file__", None) or module.__name__)
            gone = f"{file} no longer has {'.'.join(names)}"
            raise LookupError(self.failures.get(names[0], gone)) from None
        return found

    def _load(self, path: Path) -> tuple[ModuleType, ast.Module]:
        if path not in self._loaded:
            tree = parse(path, self.checkout)
            module = ModuleType(f"gradaudit_script_{len(self._loaded)}")
            module.__file__ = str(path)
            if path == self.checkout.script:
                module.__package__ = self._package
                vars(module).update(self.variables)
            sys.modules[module.__name__] = module
            self._loaded[path] = (module, tree)
            body = tree.body
            if guarded := any(map(_is_main_guard, body)):
                needed = _drawn_on(tree, _names_in_definitions(tree))
                assignments = (each for each in body if isinstance(each, _ASSIGNMENTS))
                self._waiting += [x for x in assignments if needed.isdisjoint(_assigned(x))]
                body = [each for each in body if each not in self._waiting]
            self._define(body, module, guarded=guarded)
            if path == self.checkout.script:
                self._override(module, tree)
        return self._loaded[path]

    def _run_waiting(self, module: ModuleType, tree: ast.Module, function: str) -> None:
        needed = _drawn_on(tree, {function}) - self._put_back.keys()
        due = [x for x in tree.body if x in self._waiting and not needed.isdisjoint(_assigned(x))]
        self._waiting = [each for each in self._waiting if each not in due]
        self._define(due, module, guarded=True)

    def _define(
        self, body: list[ast.stmt], module: ModuleType, *, guarded: bool, inner: bool = False
    ) -> None:
        path = Path(module.__file__ or "")
        is_script = path == self.checkout.script
        for statement in body:
            names = bound_names(statement)
            as_in_the_job = is_script and names and all(each in self.variables for each in names)
            if as_in_the_job and not self.edits.affect(names):
                continue
            ran = _is_definition(statement, guarded) and self._run(statement, module, inner)
            if not ran and is_script:
                self.skipped_lines.add(statement.lineno)
                inside = (each for each in ast.walk(statement) if isinstance(each, ast.stmt))
                self._left_out.update(name for each in inside for name in bound_names(each))

    def _run(self, statement: ast.stmt, module: ModuleType, inner: bool) -> bool:
        """A line that needs the job's environment fails. If it matters, that shows later."""
        file = module.__file__ or ""
        postponed = vars(module).get("annotations") is __future__.annotations
        flags = __future__.annotations.compiler_flag * postponed
        try:
            # A parser of arguments prints its usage before it gives up.
            with contextlib.redirect_stderr(io.StringIO()):
                exec(compile(ast.Module([statement], []), file, "exec", flags), vars(module))
        except (Exception, SystemExit) as error:
            lacks_the_job = inner or (isinstance(error, NameError) and error.name in self._left_out)
            edited = self.edits.touch(Path(file), statement) and not lacks_the_job
            if edited or self._is_from_an_edit(error, file):
                raise CapsuleError(self.describe(error)) from None
            for name in bound_names(statement) or [getattr(statement, "name", "")]:
                self.failures[name] = self.describe(error)
            return False
        return True

    def _is_from_an_edit(self, error: BaseException, apart_from: str = "") -> bool:
        files = {frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)}
        edited = any(Path(file) in self.edits.changed_files for file in files - {apart_from})
        return edited or isinstance(error, SyntaxError)


def _names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def _assigned(statement: ast.stmt) -> set[str]:
    """For `TABLE["a"] = 1`, that is `TABLE`."""
    return _names_in(getattr(statement, "targets", None) or [vars(statement)["target"]])


def _names_in_definitions(tree: ast.Module) -> set[str]:
    """Those in classes and closures, and those that it takes to define the plain functions."""
    parts = [each for each in ast.walk(tree) if isinstance(each, (*_DEFINITIONS, ast.Lambda))]
    plain = [each for each in tree.body if isinstance(each, ast.FunctionDef)]
    heads = (x for each in plain for x in (each.args, each.returns, *each.decorator_list) if x)
    return _names_in([*(each for each in parts if each not in plain), *heads])


def _drawn_on(tree: ast.Module, names: set[str]) -> set[str]:
    """`names`, and all that their top-level assignments and functions lead to."""
    mentions: dict[str, set[str]] = {}
    for each in tree.body:
        if isinstance(each, (*_ASSIGNMENTS, ast.FunctionDef)):
            for name in [each.name] if isinstance(each, ast.FunctionDef) else _assigned(each):
                mentions.setdefault(name, set()).update(_names_in([each]))
    return reachable(names, mentions)


def _inner_blocks(tree: ast.Module) -> Iterator[list[ast.stmt]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt) and not isinstance(node, ast.ClassDef):
            yield from (getattr(node, name, []) for name in ("body", "orelse"))


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)


def _is_definition(statement: ast.stmt, guarded: bool) -> bool:
    if isinstance(statement, _ASSIGNMENTS):
        return guarded or not has_call(statement)
    if isinstance(statement, ast.Try):
        return not has_call(statement)
    return isinstance(statement, (*_DEFINITIONS, ast.Import, ast.ImportFrom))
