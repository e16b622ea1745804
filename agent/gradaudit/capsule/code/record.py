"""What a capsule remembers of the job's code: paths and checksums, and none of its text."""

import ast
import functools
import os
import sys
import time
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from gradaudit import sites
from gradaudit.capsule.code.outline import Outline, outline_of
from gradaudit.run_dir.job_record import main_script, repository_of

_LOADED_AT = time.time()
_MAX_FILES = 2000
_MAX_FILE_BYTES = 1 << 20
# Files that do not get their turn in this time are compared as a whole.
_OUTLINE_SECONDS = 1.0
_SETTINGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")


def checksum_of(file: str | Path) -> int:
    try:
        return zlib.crc32(Path(file).read_bytes())
    except OSError:
        return 0


def is_users_module(name: str, file: str) -> bool:
    ours = name.startswith("gradaudit")
    return not ours and file.endswith(".py") and sites.owner_of(file) == "user"


def loaded_modules() -> Iterator[tuple[str, str]]:
    """Each module's name and file. A lazy module's `__getattr__` is not woken."""
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, type(sys)) else None
        if isinstance(file, str) and os.path.isabs(file):
            yield name, os.path.normpath(file)


def describe_code(stack: sites.Stack, in_step: Collection[str]) -> dict[str, Any]:
    """`stack` is that of the fault, and `in_step` the other files that the step is known to run."""
    script, modules = main_script(), dict(loaded_modules())
    at_fault = [os.path.abspath(line.file) for line in stack]
    own = {name: file for name, file in modules.items() if is_users_module(name, file)}
    first = [script, *(file for file in at_fault if file in own.values())]
    files = [*first, *sorted(own.values(), key=lambda file: file not in in_step)]
    files = [file for file in dict.fromkeys(files) if os.path.isfile(file)]
    root = _project_root(Path(script))
    until = time.monotonic() + _OUTLINE_SECONDS
    described: dict[str, Any] = {}
    named = list(_settings_in_arguments())
    for file in files[:_MAX_FILES]:
        checksum = checksum_of(file)
        wanted = file in in_step or Path(file).is_relative_to(root)
        outlined = file in first or (wanted and time.monotonic() < until)
        described[file] = {
            "checksum": checksum,
            "parts": _checksums(file, checksum) if outlined else None,
            "written_meanwhile": os.path.getmtime(file) > _LOADED_AT,
        }
        if file in first and (outline := _outline(file, checksum)):
            named += _settings_in(outline, file)
    settings = {os.path.abspath(each) for each in named if _is_small_file(each)}
    return {
        "root": str(root),
        "package": str(vars(sys.modules["__main__"]).get("__package__") or ""),
        "import_path": _import_path(own),
        "modules": {name: file for name, file in own.items() if file in described},
        "anchors": list(dict.fromkeys(first)),
        "files": described,
        "settings": {file: checksum_of(file) for file in settings},
        "libraries": {
            name: checksum_of(file)
            for name, file in modules.items()
            if file in at_fault and file not in described
        },
    }


def _project_root(script: Path) -> Path:
    installed = any(part in ("site-packages", "dist-packages", "bin") for part in script.parts)
    start = Path.cwd() if installed else script.parent
    return repository_of(start) or (Path.cwd() if start.is_relative_to(Path.cwd()) else start)


def _import_path(modules: dict[str, str]) -> list[str]:
    """The folders that the user's modules were found in, in the order in which they were tried."""
    folders = set()
    for name, file in modules.items():
        module = Path(file).parent if file.endswith("__init__.py") else Path(file).with_suffix("")
        if module.parts[-len(parts := tuple(name.split("."))) :] == parts:
            folders.add(str(module.parents[len(parts) - 1]))
    tried = (os.path.abspath(each) for each in sys.path if isinstance(each, str))
    return list(dict.fromkeys([*(each for each in tried if each in folders), *sorted(folders)]))


@functools.lru_cache(maxsize=8)
def _outline(file: str, _checksum: int) -> Outline | None:
    try:
        return outline_of(ast.parse(Path(file).read_bytes())) if _is_small_file(file) else None
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None


@functools.lru_cache(maxsize=_MAX_FILES)
def _checksums(file: str, checksum: int) -> dict[str, list[int]] | None:
    outline = _outline(file, checksum)
    return {key: part.checksums for key, part in outline.items()} if outline else None


def script_outline() -> Outline:
    return _outline(main_script(), checksum_of(main_script())) or {}


def _settings_in_arguments() -> Iterator[str]:
    """A JSON file is as likely to be the job's output, so it counts only when it is called so."""
    for before, argument in zip(sys.argv, sys.argv[1:], strict=False):
        called_so = any(word in before + argument for word in ("conf", "cfg", "setting"))
        if argument.endswith(_SETTINGS) or (argument.endswith(".json") and called_so):
            yield argument.rpartition("=")[2]


def _settings_in(outline: Outline, file: str) -> Iterable[str]:
    tree = next(iter(outline.values())).node
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(name := node.value, str):
            if name.endswith((*_SETTINGS, "config.json", "settings.json")):
                yield from (name, os.path.join(os.path.dirname(file), name))


def _is_small_file(file: str) -> bool:
    return os.path.isfile(file) and os.path.getsize(file) <= _MAX_FILE_BYTES
