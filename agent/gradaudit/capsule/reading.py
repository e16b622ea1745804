"""Opening a capsule's file. Nothing in it is unpickled but plain data and tensors."""

import pickle
from pathlib import Path
from typing import Any

import torch

from gradaudit.capsule.errors import CapsuleError
from gradaudit.capsule.integrity import damage_in
from gradaudit.capsule.writing import FORMAT

# An earlier release wrote it for a capsule whose frozen weights lie in another.
_BORROWING_FORMAT = 2
_KEYS = {"torch", "script", "device", "step_number", "summary", "step", "operation"}


def read_capsule(path: Path, place: Any = "cpu", *, lazily: bool = False) -> dict[str, Any]:
    """`place` is a `map_location`. `lazily` maps a file that has been checked, and reads little."""
    try:
        if not lazily and (damage := damage_in(path)):
            raise CapsuleError(f"{path} is damaged, or is not a capsule: {damage}")
        contents = torch.load(path, place, weights_only=True, mmap=lazily)
    except OSError as error:
        raise CapsuleError(f"cannot read {path}: {error.strerror or error}") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, LookupError):
        raise CapsuleError(f"{path} is damaged, or is not a capsule") from None
    if not isinstance(contents, dict) or "format" not in contents:
        raise CapsuleError(f"{path} is not a capsule")
    if contents["format"] != (_BORROWING_FORMAT if "borrows_from" in contents else FORMAT):
        raise CapsuleError(f"{path} has format {contents['format']}: upgrade gradaudit")
    if not contents.keys() >= _KEYS:
        raise CapsuleError(f"{path} is not a capsule")
    return contents
