"""Loading the definitions of a training script without starting to train."""

import ast
import contextlib
import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Try)


class Scripts:
    def __init__(self, main_file: str) -> None:
        self._main_file = main_file
        self._loaded: dict[Path, tuple[ModuleType, ast.Module]] = {}
        sys.path[:0] = [str(locate(main_file).parent), str(Path.cwd())]

    def find(self, module: str, name: str, file: str) -> Any:
        """Raises whatever the user's code raises on import, and `AttributeError` if it is gone."""
        if module in ("__main__", "__mp_main__") or (file and "<locals>" in name):
            return self.find_in_file(file or self._main_file, name)
        found: Any = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
        return found

    def find_in_file(self, file: str, name: str) -> Any:
        module, tree = self._load(locate(file))
        parts = name.rpartition("<locals>.")[2].split(".")
        if not hasattr(module, parts[0]):
            for outer in ast.walk(tree):
                body = outer.body if isinstance(outer, ast.FunctionDef) else []
                if any(getattr(statement, "name", None) == parts[0] for statement in body):
                    _define(body, module, guarded=False)
        found: Any = module
        for part in parts:
            found = getattr(found, part)
        return found

    def _load(self, path: Path) -> tuple[ModuleType, ast.Module]:
        if path not in self._loaded:
            tree = ast.parse(path.read_bytes(), str(path))
            module = ModuleType(f"gradaudit_script_{len(self._loaded)}")
            module.__file__ = str(path)
            sys.modules[module.__name__] = module
            self._loaded[path] = (module, tree)
            _define(tree.body, module, guarded=any(map(_is_main_guard, tree.body)))
        return self._loaded[path]


def locate(file: str) -> Path:
    """Where the file was, or else in the current folder, as on a colleague's machine."""
    return Path(file) if Path(file).is_file() else Path(Path(file).name).absolute()


def _define(body: list[ast.stmt], module: ModuleType, *, guarded: bool) -> None:
    for statement in body:
        if _is_definition(statement, guarded):
            # A line that needs the job's environment fails. If it matters, that shows later.
            with contextlib.suppress(Exception):
                code = compile(ast.Module([statement], []), module.__file__ or "", "exec")
                exec(code, vars(module))


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)


def _is_definition(statement: ast.stmt, guarded: bool) -> bool:
    calls = any(isinstance(node, ast.Call) for node in ast.walk(statement))
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        return guarded or not calls
    return isinstance(statement, _DEFINITIONS) and not (isinstance(statement, ast.Try) and calls)
