"""Checksums of the job's lines, arguments and libraries, which show later what has been edited."""

import linecache
import os
import re
import sys
import zlib
from collections.abc import Collection, Iterable, Sequence

import torch

from gradaudit import notebook, sites
from gradaudit.capsule.code.record import is_users_module, loaded_modules
from gradaudit.capsule.start.contents import Code
from gradaudit.run_dir.job_record import main_script
from gradaudit.run_dir.masking import mask_arguments, mask_value

_MAX_FILES = 2000
_QUOTED_NAME = re.compile(r"""["']([A-Z][A-Z0-9_]+)["']""")
# Launchers and schedulers set these anew for each run.
_OF_THE_LAUNCH = re.compile(r".*(RANK|WORLD_SIZE)|(MASTER|SLURM|TORCHELASTIC|GRADAUDIT|OMP)_.*")


def checksum(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def line_checksum(file: str, number: int) -> int:
    return checksum(_bare(linecache.getline(file, number)))


def call_key(name: str, grad_enabled: bool, stack: sites.Stack) -> str:
    """Equal for the same call in another process, wherever its line has moved to."""
    line = f"{stack[0].function} {line_checksum(*stack[0][:2])}" if stack else ""
    return f"{name} {grad_enabled:d} {line}"


def users_files() -> list[str]:
    files = (file for name, file in loaded_modules() if is_users_module(name, file))
    script = [main_script()] if os.path.isfile(main_script()) else []
    # A kernel's launcher is no code of the user's.
    own = notebook.cell_files() or script
    return list(dict.fromkeys([*own, *sorted(files)]))[:_MAX_FILES]


def lines_of(file: str) -> list[str]:
    """Without comments and layout."""
    return list(filter(None, map(_bare, linecache.getlines(file))))


def describe(stacks: Sequence[sites.Stack], fault: sites.Stack, more: Collection[str] = ()) -> Code:
    """`stacks` are those of the step's calls. `more` names further modules of libraries."""
    own = {file: lines_of(file) for file in users_files()}
    on_the_way = {line.file for stack in (*stacks, fault) for line in stack if line.library}
    libraries = {n: lines_of(f) for n, f in loaded_modules() if f in on_the_way or n in more}
    lines = {line for each in (*own.values(), *libraries.values()) for line in each}
    named = {name for each in own.values() for name in _QUOTED_NAME.findall("\n".join(each))}
    loop = _loop_of(stacks)
    return Code(
        lines=torch.tensor(sorted(map(checksum, lines)), dtype=torch.int64, device="cpu"),
        files=list(map(checksum, own.values())),
        libraries={name: checksum(each) for name, each in libraries.items()},
        versions=_versions(),
        arguments=checksum(() if notebook.is_notebook() else _arguments()),
        environment={
            name: checksum(mask_value(name, os.environ[name]))
            for name in named & os.environ.keys()
            if not _OF_THE_LAUNCH.fullmatch(name)
        },
        loop=loop,
        fault=[
            (line.function, line_checksum(line.file, line.number), sites.short(line))
            for line in within(loop, fault)
        ],
    )


def within(loop: str, stack: sites.Stack) -> sites.Stack:
    """The lines of the loop's function, and of those that it has called."""
    ends = (at + 1 for at, line in enumerate(stack) if line.function == loop)
    return stack[: next(ends, None)]


def _loop_of(stacks: Iterable[sites.Stack]) -> str:
    """The innermost function that all of them pass through."""
    loop = ""
    for lines in zip(*(stack[::-1] for stack in stacks), strict=False):
        if len({(line.file, line.function) for line in lines}) > 1:
            break
        loop = lines[0].function
    return loop


def _arguments() -> list[str]:
    typed = (str(each) for each in sys.argv[1:] if not re.match(r"--local.rank", str(each)))
    return mask_arguments(list(typed))


def _versions() -> dict[str, str]:
    packages = {name: sys.modules.get(name) for name, _ in loaded_modules() if "." not in name}
    versions = {name: vars(each).get("__version__") for name, each in packages.items() if each}
    return {name: str(each) for name, each in versions.items() if isinstance(each, str)}


def _bare(line: str) -> str:
    return re.sub(r"""(^|\s)#[^"']*$|^\s*#.*|\s""", "", line)
