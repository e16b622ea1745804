"""The modules and optimizers that exist in this process, oldest first. None is kept alive."""

import weakref
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

_modules: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()
_new_modules: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()
_optimizers: "weakref.WeakValueDictionary[int, Optimizer]" = weakref.WeakValueDictionary()


def note_module(module: nn.Module) -> None:
    _modules[id(module)] = _new_modules[id(module)] = module


def note_optimizer(optimizer: Optimizer) -> bool:
    """Return whether it is new. One that was copied or unpickled shows only when it is used."""
    new = id(optimizer) not in _optimizers
    if new:
        _optimizers[id(optimizer)] = optimizer
    return new


def modules() -> list[nn.Module]:
    return list(_modules.values())


def take_new_modules() -> list[nn.Module]:
    """Those that have been built since the last call."""
    found = list(_new_modules.values())
    _new_modules.clear()
    return found


def count_optimizers() -> int:
    return len(_optimizers)


def optimizers_among(ids: Iterable[int]) -> list[Optimizer]:
    return [each for each in map(_optimizers.get, ids) if each is not None]


def optimizers() -> list[Optimizer]:
    return list(_optimizers.values())


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimized_ids() -> set[int]:
    return {id(each) for optimizer in optimizers() for each in parameters_of(optimizer)}


def repeats_an_older_one(optimizer: Optimizer) -> bool:
    """A wrapper, such as Lookahead, shares the groups of the optimizer inside it."""
    own = list(map(id, parameters_of(optimizer)))
    for other in optimizers():
        if other is optimizer:
            break
        if type(other) is type(optimizer) and other.param_groups is not optimizer.param_groups:
            first = other.param_groups[0]["params"][:1]
            if list(map(id, first)) == own[:1] and list(map(id, parameters_of(other))) == own:
                return True
    return False
