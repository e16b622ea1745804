"""Which objects a replay shares with the script, which it silences, and which it cannot copy."""

import datetime
import enum
import io
import numbers
import pathlib
import re
import threading
import types
import weakref
from typing import Any

import torch
from torch import nn

from gradaudit import sites

SHARED, SILENCED, COPIED, NOT_COPYABLE = range(4)

_IMMUTABLE = (
    *(numbers.Number, str, bytes, range, slice, frozenset, enum.Enum, re.Pattern),
    *(type(None), type(...), type(NotImplemented), types.CodeType, torch.Size),
    *(pathlib.PurePath, datetime.date, datetime.timedelta),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.GenericAlias, types.UnionType),
)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_TRACKERS = (
    *("torch.utils.tensorboard", "tensorboardX", "tqdm", "rich.progress", "wandb", "mlflow"),
    *("neptune", "comet_ml", "clearml", "aim", "trackio", "swanlab"),
)
# Their objects stand for something outside the process, or have workers of their own.
_OUTSIDE = (
    *("multiprocessing", "concurrent", "asyncio", "socket", "subprocess", "ctypes", "mmap"),
    "torch.utils.data.dataloader",
)
# Of torch's own objects other than modules, only these hold state that a forward may change.
_STATE_OF_TORCH = ("torch.nn", "torch.ao", "torch.distributions", "torch.utils.hooks")
_STATELESS = ("torch", "triton", "gradaudit", "logging", "typing")


_treatments: "weakref.WeakKeyDictionary[type, int]" = weakref.WeakKeyDictionary()


def treatment_of(kind: Any) -> int:
    """For an instance of this class that is no tensor, function, class or Python module."""
    if (known := _treatments.get(kind)) is None:
        known = _treatments[kind] = _choose(kind)
    return known


def _choose(kind: type) -> int:
    if issubclass(kind, torch.jit.ScriptModule):
        return SHARED  # Its state lies in C++.
    if issubclass(kind, nn.Module | torch.Generator):
        return COPIED
    homes = [each.__module__ for each in kind.__mro__]
    if any(is_tracker(each) for each in homes):
        return SILENCED
    if _within(homes[0], _OUTSIDE) or issubclass(kind, io.IOBase):
        return NOT_COPYABLE
    if _within(homes[0], _STATE_OF_TORCH) or _within(homes[0], ("torch.utils.data",)):
        return COPIED
    of_numpy = homes[0].startswith("numpy") and not hasattr(kind, "__setitem__")
    of_numpy &= not homes[0].startswith("numpy.random")
    stateless = _within(homes[0], _STATELESS) or of_numpy or kind.__name__ == "_tuplegetter"
    return SHARED if stateless or issubclass(kind, _IMMUTABLE + _LOCKS) else COPIED


def is_tracker(module_name: str) -> bool:
    return _within(module_name, _TRACKERS)


def is_output_file(value: Any) -> bool:
    if type(value).__module__ == "_csv":
        return hasattr(value, "writerow")
    return issubclass(type(value), io.IOBase) and not value.closed and value.writable()


def is_users_module(module: types.ModuleType) -> bool:
    file = vars(module).get("__file__")
    return sites.owner_of(file) == "user" if file else module.__name__ == "__main__"


def _within(name: object, packages: tuple[str, ...]) -> bool:
    return any(name == each or str(name).startswith(f"{each}.") for each in packages)


def is_immutable(kind: type) -> bool:
    return issubclass(kind, _IMMUTABLE)
