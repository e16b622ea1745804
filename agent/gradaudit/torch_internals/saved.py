"""The tensors that an autograd node has saved for backward."""

import bisect
import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradaudit.torch_internals.engine import is_custom, next_node_number, node_number

_C: Any = torch._C
F = TypeVar("F", bound=Callable[..., Any])


class SavedTensor(NamedTuple):
    name: str
    tensor: Tensor


@functools.cache
def _saved_names(node_type: type) -> tuple[str, ...]:
    prefix = "_raw_saved_"
    return tuple(name.removeprefix(prefix) for name in dir(node_type) if name.startswith(prefix))


def show_what_it_unpacks(unpack: F) -> F:
    """For a hook of the agent's own, under which a tensor that was packed is the one saved."""
    vars(unpack)["packs_plainly"] = True
    return unpack


def is_of_a_checkpoint(hooks: Any) -> bool:
    """Whether these saving hooks unpack a tensor by recomputing it."""
    return type(hooks).__name__ == "_checkpoint_hook"


def saved_tensors(node: Node) -> list[SavedTensor]:
    """What the node still holds, stale or not. Tensors that a hook has packed are left out."""
    if not has_raw_saved_tensors():
        return _saved_tensors_by_unpacking(node)
    found = []
    for name in _saved_names(type(node)):
        try:
            raw = getattr(node, f"_raw_saved_{name}")
            for each in raw if isinstance(raw, tuple) else (raw,):
                hook = each and each.unpack_hook
                hidden = each is None or (hook and not hasattr(hook, "packs_plainly"))
                if not hidden and isinstance(tensor := each.data, Tensor):
                    found.append(SavedTensor(name, tensor))
        except RuntimeError:  # Freed already.
            continue
    return found


@functools.cache
def has_raw_saved_tensors() -> bool:
    """Older releases show a saved tensor only by unpacking it."""
    return all(hasattr(_C._autograd.SavedTensor, name) for name in ("data", "unpack_hook"))


# From which node number on how many saving hooks were active. Unpacking would run them.
_hook_depths = [(0, 0)]


def note_saving_hooks(change: int, *_call: Any) -> None:
    number, (last, depth) = next_node_number(), _hook_depths[-1]
    if number >= last:  # A device's autograd thread has numbers of its own.
        _hook_depths.append((number, depth + change))
    if len(_hook_depths) > 100_000:
        _hook_depths[:50_000] = [(0, 1)]


def _saved_tensors_by_unpacking(node: Node) -> list[SavedTensor]:
    names = _saved_names(type(node))
    if not names or _hook_depths[bisect.bisect(_hook_depths, (node_number(node), math.inf)) - 1][1]:
        return []
    found = []
    for name in names:
        try:
            value = _unpack(node, name)
        except RuntimeError as error:
            value = _stale_tensors(node, name, error) if "inplace" in str(error) else ()
        tensors = value if isinstance(value, tuple) else (value,)
        found += [SavedTensor(name, each.detach()) for each in tensors if each is not None]
    return found


def _stale_tensors(node: Node, name: str, error: RuntimeError) -> tuple[Tensor, ...]:
    """A pack hook is handed the tensor unchecked. Its unpack hook keeps the error that is due."""
    metadata: Any = node.metadata
    if (key := f"gradaudit {name}") not in metadata:
        tensors, text = metadata.setdefault(key, []), str(error)

        def unpack(_packed: None) -> Tensor:
            raise RuntimeError(text)

        raw = getattr(node, f"_raw_saved_{name}")
        for each in raw if isinstance(raw, tuple) else (raw,):
            with contextlib.suppress(RuntimeError, AttributeError):  # It saved None.
                each.register_hooks(lambda tensor: tensors.append(tensor.detach()), unpack)
    return tuple(metadata[key])


def _unpack(node: Node, name: str) -> Any:
    return getattr(node, "saved_tensors" if is_custom(node) else f"_saved_{name}")


def unpack_error(node: Node, name: str) -> str:
    """What PyTorch would raise on reading this saved tensor, or an empty string."""
    try:
        _unpack(node, name)
    except RuntimeError as error:
        return str(error)
    return ""


def is_unread_statistic(node: Node, name: str) -> bool:
    """BatchNorm saves its running statistics, and reads them only in evaluation mode."""
    return name.startswith("running_") and bool(getattr(node, "_saved_training", False))
