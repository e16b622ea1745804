"""`replay --set`: another value for an attribute that the capsule saved."""

import ast
import difflib
import functools
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.capsule.errors import CapsuleError
from gradaudit.diagnose.origins.step import Step
from gradaudit.record.module_state import ListedState

_WRAPPERS = ("module.", "_orig_mod.", "model.", "self.")
_SPELLINGS = {"true": True, "false": False, "none": None, "null": None}
_SWITCHES = {"1": True, "yes": True, "on": True, "0": False, "no": False, "off": False}
_ABSENT = object()


def apply_overrides(step: Step, overrides: Mapping[str, str]) -> bool:
    """Return whether any value differs from the saved one."""
    changed = False
    for name, text in overrides.items():
        for owner, attribute in _targets(step, name):
            changed |= _set(step, owner, attribute, name, text)
    return changed


def name_of(step: Step, class_name: str, attribute: str) -> str | None:
    """How `--set` would name this attribute of a class's modules, if they have it."""
    paths = [
        path
        for path, module in _modules(step)
        if type(module).__name__ == class_name and attribute in vars(module)
    ]
    if not paths:
        return None
    return f"{paths[0] if len(paths) == 1 else class_name}.{attribute}".lstrip(".")


def _modules(step: Step) -> Iterator[tuple[str, nn.Module]]:
    """A module outside the model, such as a loss, goes by its class."""
    seen: set[nn.Module] = set()
    for model in (step.model, *step.models):
        for root in model.network.roots:
            yield from root.named_modules(seen)
    for entry in step.entries:
        if isinstance(entry.target, nn.Module):
            yield from entry.target.named_modules(seen, type(entry.target).__name__)


def _targets(step: Step, name: str) -> list[tuple[Any, str]]:
    modules = list(_modules(step))
    plain = name
    while not (found := _matching(modules, plain)) and plain.startswith(_WRAPPERS):
        plain = plain.partition(".")[2]
    if found:
        return found
    known = [
        f"{path}.{key}".lstrip(".")
        for path, module in modules
        for key in vars(module)
        if not key.startswith("_") and key != "training"
    ]
    alike = [each for each in known if each.rpartition(".")[2] == name.rpartition(".")[2]]
    nearest = (difflib.get_close_matches(name, known) or alike)[:3]
    hint = f"; the nearest: {', '.join(nearest)}" if nearest else ""
    raise CapsuleError(f"--set {name}: the model has no such attribute{hint}")


def _matching(modules: list[tuple[str, nn.Module]], name: str) -> list[tuple[Any, str]]:
    """A module's path, pattern or class comes first, and then a way through its attributes."""
    *way, attribute = name.split(".")
    for split in range(len(way), -1, -1):
        pattern, found = ".".join(way[:split]), {}
        for path, module in modules:
            if fnmatchcase(path, pattern) or type(module).__name__ == pattern:
                owner = functools.reduce(_get, way[split:], module)
                if _get(owner, attribute) is not _ABSENT or _reads(owner, attribute):
                    found[id(owner)] = (owner, attribute)
        if found:
            return list(found.values())
    return []


def _get(owner: Any, name: str) -> Any:
    return owner.get(name, _ABSENT) if isinstance(owner, dict) else getattr(owner, name, _ABSENT)


def _reads(owner: Any, attribute: str) -> bool:
    """An edit may have given the class an attribute that the saved object lacks."""
    classes = (kind for kind in type(owner).__mro__ if not kind.__module__.startswith("torch."))
    codes = (getattr(each, "__code__", None) for kind in classes for each in vars(kind).values())
    return any(code is not None and attribute in code.co_names for code in codes)


def _set(step: Step, owner: Any, attribute: str, name: str, text: str) -> bool:
    old = _get(owner, attribute)
    if callable(old):
        raise CapsuleError(f"--set {name}: that is a {type(old).__name__}, and no plain value")
    try:
        value = _value(text.strip(), old)
    except (ValueError, TypeError, RuntimeError):
        raise CapsuleError(
            f"--set {name}: {text!r} cannot stand for its {type(old).__name__}"
        ) from None
    for entry in step.entries:
        # Each call would start from the value that was recorded with it.
        buffers, attributes = (
            [each for each in saved if each.module is not owner or each.name != attribute]
            for saved in (entry.buffers, entry.attributes)
        )
        entry.states = [ListedState(buffers, attributes)]  # type: ignore[arg-type]
    if isinstance(old, Tensor):
        same, old.data = torch.equal(old, value), value
        return not same
    try:
        if isinstance(owner, dict):
            owner[attribute] = value
        else:
            object.__setattr__(owner, attribute, value)
    except AttributeError:
        raise CapsuleError(f"--set {name}: that attribute cannot be written") from None
    return type(old) is not type(value) or bool(old != value)


def _value(text: str, old: Any) -> Any:
    value = _SWITCHES.get(text.lower(), _ABSENT) if type(old) is bool else _ABSENT
    value = _literal(text) if value is _ABSENT else value
    if isinstance(old, Tensor):
        return torch.tensor(value, dtype=old.dtype, device=old.device).expand_as(old).clone()
    if isinstance(old, str):
        return value if isinstance(value, str | None) else text
    if isinstance(old, torch.dtype):
        if not isinstance(dtype := getattr(torch, text.removeprefix("torch."), None), torch.dtype):
            raise ValueError
        return dtype
    if isinstance(old, int | float):
        if not isinstance(value, int | float | None):
            raise ValueError
        return float(value) if type(old) is float and value is not None else value
    return value


def _literal(text: str) -> Any:
    if text.lower() in _SPELLINGS:
        return _SPELLINGS[text.lower()]
    for read in (ast.literal_eval, float):
        try:
            return read(text)
        except (ValueError, SyntaxError):
            continue
    return text
