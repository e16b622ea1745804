"""The modules and optimizers that exist in this process, oldest first. None is kept alive."""

import weakref

from torch import Tensor, nn
from torch.optim import Optimizer

_modules: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()
_optimizers: "weakref.WeakValueDictionary[int, Optimizer]" = weakref.WeakValueDictionary()


def note_module(module: nn.Module) -> None:
    _modules[id(module)] = module


def note_optimizer(optimizer: Optimizer) -> bool:
    """Return whether it is new. One that was copied or unpickled shows only when it is used."""
    new = id(optimizer) not in _optimizers
    if new:
        _optimizers[id(optimizer)] = optimizer
    return new


def modules() -> list[nn.Module]:
    return list(_modules.values())


def optimizers() -> list[Optimizer]:
    return list(_optimizers.values())


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimized_ids() -> set[int]:
    return {id(each) for optimizer in optimizers() for each in parameters_of(optimizer)}


def repeats_an_older_one(optimizer: Optimizer) -> bool:
    """A wrapper, such as Lookahead, shares the groups of the optimizer inside it."""
    for other in optimizers():
        if other is optimizer:
            break
        if type(other) is type(optimizer) and other.param_groups is not optimizer.param_groups:
            if list(map(id, parameters_of(other))) == list(map(id, parameters_of(optimizer))):
                return True
    return False
