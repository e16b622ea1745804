"""Whether something that the script saves holds a model's weights."""

import itertools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradaudit.watch.network import Network

_DEPTH = 3
_SEARCHED = 4096


def holds_weights(contents: Any, network: Network, depth: int = _DEPTH) -> bool:
    """By name and shape, since the tensors may be copies. An optimizer's state has no names."""
    if isinstance(contents, nn.Module):
        return any(id(each) in network.names for each in contents.parameters())
    if isinstance(contents, list | tuple):
        return depth > 0 and any(holds_weights(x, network, depth - 1) for x in contents[:8])
    if not isinstance(contents, Mapping):
        return False
    for key, value in itertools.islice(contents.items(), _SEARCHED):
        if isinstance(value, Tensor):
            if isinstance(key, str) and _is_parameter(key, value, network):
                return True
        elif depth and holds_weights(value, network, depth - 1):
            return True
    return False


def _is_parameter(key: str, value: Tensor, network: Network) -> bool:
    """A wrapper or a framework puts its own name in front."""
    parts = key.replace("_orig_mod.", "").split(".")
    names = (".".join(parts[start:]) for start in range(min(3, len(parts))))
    known = (network.parameters.get(each) for name in names for each in _spellings(name))
    plain = (each for each in known if each is not None and not is_lazy(each))
    return not is_lazy(value) and any(each.shape == value.shape for each in plain)


def _spellings(name: str) -> tuple[str, str]:
    """PEFT leaves the adapter's name out of what it saves."""
    module, _, tensor = name.rpartition(".")
    return name, f"{module}.default.{tensor}"
