"""Finding torchrun and reading its arguments, without the seconds that importing torch takes."""

import ast
import difflib
import importlib.util
import shutil
import sys
import sysconfig
from collections.abc import Collection, Sequence
from pathlib import Path

from gradaudit_cli.errors import USAGE_STATUS, Failure

ONE_PROCESS = ("--standalone", "--local-addr", "127.0.0.1")


def torchrun_command() -> list[str]:
    if _torchrun_source() is not None:
        # Unlike `-m`, the script keeps the working directory's modules out of the launcher.
        script = Path(sysconfig.get_path("scripts"), "torchrun")
        if script.is_file():
            return [sys.executable, str(script)]
        return [sys.executable, "-m", "torch.distributed.run"]
    if on_path := shutil.which("torchrun"):
        return [on_path]
    raise Failure(f"torch is not installed for {sys.executable}, and torchrun is not on PATH", 127)


def find_script(arguments: Sequence[str], own_flags: Collection[str]) -> str:
    """Return the script among torchrun's arguments, and refuse a flag that torchrun would."""
    takes_value = _torchrun_flags()
    if not takes_value:
        return guess_script(arguments)
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--":
            continue
        if not argument.startswith("-"):
            return argument
        if argument.startswith("--"):
            flag, joined, _ = argument.partition("=")
        else:
            flag, joined = argument[:2], argument[2:]
        if flag in own_flags:
            raise Failure(f"{flag} must come before torchrun's arguments", USAGE_STATUS)
        # torchrun accepts the start of a flag.
        matches = [flag] if flag in takes_value else [f for f in takes_value if f.startswith(flag)]
        if not matches:
            close = difflib.get_close_matches(flag, [*own_flags, *takes_value], n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise Failure(f"neither gradaudit nor torchrun has {flag}{hint}", USAGE_STATUS)
        if takes_value[matches[0]] and not joined:
            next(remaining, None)
    raise Failure("no script follows torchrun's arguments", USAGE_STATUS)


def guess_script(command: Sequence[str]) -> str:
    """Return the word of an unknown launcher's command that best names the run."""
    return next((word for word in command if word.endswith((".py", ".sh"))), command[0])


def _torchrun_source() -> Path | None:
    spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent / "distributed" / "run.py" if spec and spec.origin else None


def _torchrun_flags() -> dict[str, bool]:
    """Whether each flag of the installed torchrun takes a value. Empty when that is unknown."""
    source = _torchrun_source()
    try:
        tree = ast.parse(source.read_bytes() if source else "")
    except (OSError, SyntaxError):
        return {}
    flags = {}
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "add_argument":
            action = next((ast.unparse(k.value) for k in call.keywords if k.arg == "action"), "")
            for name in call.args:
                if isinstance(name, ast.Constant) and str(name.value).startswith("-"):
                    flags[str(name.value)] = action not in ("check_env", "'store_true'")
    return flags
