"""Whether something that the script saves holds a model's weights."""

import itertools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradaudit.model.network import Network
from gradaudit.record.held_values import is_plain
from gradaudit.tensors.values import host_bytes
from gradaudit.torch_internals.tensors import has_plain_values, is_freed

_DEPTH = 3
_SEARCHED = 4096
_COMPARED = 1024
# It has no weight of the model, one of that name and shape, or one with today's values too.
UNLIKE, ALIKE, CURRENT = range(3)


def likeness(contents: Any, network: Network, depth: int = _DEPTH) -> int:
    """By name and shape, since the tensors may be copies. An optimizer's state has no names."""
    if isinstance(contents, nn.Module):
        own = any(id(each) in network.names for each in contents.parameters())
        return CURRENT if own else UNLIKE
    if isinstance(contents, list | tuple):
        contents = dict(enumerate(contents[:8]))
    elif hasattr(type(contents), "state_dict"):  # A distributed checkpoint asks it for them.
        contents = getattr(contents, "__dict__", None)
    if not isinstance(contents, Mapping):
        return UNLIKE
    found, compared = UNLIKE, 0
    for key, value in itertools.islice(contents.items(), _SEARCHED):
        if not isinstance(value, Tensor):
            found = max(found, likeness(value, network, depth - 1) if depth else UNLIKE)
        elif isinstance(key, str) and (parameter := _parameter(key, value, network)) is not None:
            found, compared = max(found, ALIKE), compared + parameter.requires_grad
            found = CURRENT if parameter.requires_grad and _equal(value, parameter) else found
        if found == CURRENT or compared:
            break
    return found


def _parameter(key: str, value: Tensor, network: Network) -> Tensor | None:
    """A wrapper or a framework puts its own name in front."""
    parts = key.replace("_orig_mod.", "").split(".")
    names = (".".join(parts[start:]) for start in range(min(3, len(parts))))
    known = (network.parameters.get(each) for name in names for each in _spellings(name))
    plain = (each for each in known if each is not None and not is_lazy(each))
    return None if is_lazy(value) else next((p for p in plain if p.shape == value.shape), None)


def _equal(saved: Tensor, parameter: Tensor) -> bool:
    both = [each.detach() for each in (saved, parameter) if has_plain_values(each)]
    if len(both) < 2 or not all(map(is_plain, both)) or saved.is_quantized or is_freed(parameter):
        return False
    ours, theirs = (each.flatten()[:_COMPARED].cpu() for each in both)
    return host_bytes(ours) == host_bytes(theirs.to(ours.dtype))


def _spellings(name: str) -> tuple[str, str]:
    """PEFT leaves the adapter's name out of what it saves."""
    module, _, tensor = name.rpartition(".")
    return name, f"{module}.default.{tensor}"
