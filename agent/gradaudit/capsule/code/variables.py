"""The script's global variables that its model reads, such as parsed arguments.

The lines that compute them need the job's environment, so a capsule holds their values.
"""

import argparse
import contextlib
import inspect
import sys
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from gradaudit.capsule.code.edits import reachable
from gradaudit.capsule.code.outline import DEFAULT, FUNCTION
from gradaudit.capsule.code.record import script_outline
from gradaudit.run_dir.masking import mask_setting

_ATOMS = (type(None), bool, int, float, torch.dtype, torch.device)
_MAX_ITEMS = 512
_MAX_DEPTH = 4
_MAX_TENSOR_BYTES = 256 << 10


class _NotPlain(Exception):
    pass


def script_variables(functions: Iterable[str]) -> dict[str, Any]:
    """Those that the script's methods and closures draw on, or one of `functions`."""
    mentions: dict[str, set[str]] = {}
    names = set(functions)
    for part in script_outline().values():
        if part.kind == DEFAULT or part.owner is not None:
            names |= part.mentions
        elif part.kind == FUNCTION:
            mentions.setdefault(part.name, set()).update(part.mentions)
    namespace = vars(sys.modules["__main__"])
    names = reachable(names, mentions) & namespace.keys()
    return {name: namespace[name] for name in sorted(names) if not name.startswith("__")}


def captured_by(classes: Iterable[type]) -> dict[str, Any]:
    """What the methods of classes that the script defines inside a function take from there."""
    found: dict[str, Any] = {}
    inner = (x for x in set(classes) if x.__module__ == "__main__" and "<locals>" in x.__qualname__)
    for method in (x for kind in inner for x in vars(kind).values() if inspect.isfunction(x)):
        with contextlib.suppress(ValueError):  # A cell is empty.
            found |= inspect.getclosurevars(method).nonlocals
    return {name: value for name, value in found.items() if not name.startswith("__")}


def plain_variables(variables: Mapping[str, Any], depth: int = _MAX_DEPTH) -> dict[str, Any]:
    """Copies of those that are plain data and small, with secrets masked."""
    found = {}
    for name, value in variables.items():
        try:
            found[name] = _plain_copy(name, value, depth)
        except _NotPlain:
            continue
    return found


def _plain_copy(name: object, value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is str:
        return mask_setting(name, value)
    if kind is torch.Tensor and not value.requires_grad and value.layout == torch.strided:
        if value.nbytes <= _MAX_TENSOR_BYTES:
            return value
    if kind in (argparse.Namespace, SimpleNamespace) and depth:
        return kind(**plain_variables(vars(value), depth - 1))
    if kind in (list, tuple, dict) and len(value) <= _MAX_ITEMS and depth:
        if kind is dict:
            return {key: _plain_copy(key, item, depth - 1) for key, item in value.items()}
        return kind(_plain_copy(name, item, depth - 1) for item in mask_setting(name, value))
    raise _NotPlain
