"""With no wrapper to say so: which of the process's modules hold a set of parameters."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from gradaudit.hooks import live
from gradaudit.torch_internals.compiler import compiled_inside
from gradaudit.torch_internals.modes import in_transform
from gradaudit.torch_internals.modules import child_table, parameter_table


def roots_of(parameters: Iterable[Tensor]) -> list[nn.Module]:
    """The fewest outermost modules that cover them, oldest first."""
    chosen = set(map(id, root_of_each(parameters).values()))
    return [module for module in live.modules() if id(module) in chosen] if chosen else []


def root_of_each(parameters: Iterable[Tensor]) -> dict[int, nn.Module]:
    """By the id of each parameter that some module holds."""
    wanted = {id(each) for each in parameters if isinstance(each, nn.Parameter)}
    modules = [each for each in live.modules() if not is_mere_wrapper(each)] if wanted else []
    parents = defaultdict(list)
    for module in modules:
        for child in child_table(module).values():
            if child is not None:
                parents[id(unwrapped(child))].append(module)
    # By the id of each outermost module: the wanted parameters below it.
    covered: dict[int, set[int]] = defaultdict(set)
    for module in modules:
        own = wanted.intersection(map(id, parameter_table(module).values()))
        pending, seen = [module] if own else [], set()
        while pending:
            if id(each := pending.pop()) not in seen:
                seen.add(id(each))
                pending += parents[id(each)]
                if not parents[id(each)]:
                    covered[id(each)] |= own
    roots: dict[int, nn.Module] = {}
    for module in sorted(modules, key=lambda each: -len(covered[id(each)])):
        roots |= dict.fromkeys(covered[id(module)] - roots.keys(), module)
    return roots


def is_mere_wrapper(module: nn.Module) -> bool:
    return unwrapped(module) is not module


def unwrapped(module: nn.Module) -> nn.Module:
    """The user's module inside `DataParallel` and `torch.compile`."""
    children = child_table(module)
    inner = children.get("module") if isinstance(module, nn.DataParallel) else None
    if inner is None and children:
        inner = compiled_inside(module)
    return module if inner is None else unwrapped(inner)


def is_training(module: nn.Module) -> bool:
    """Whether a call of it now looks like a forward that a backward will follow."""
    if not (module.training and torch.is_grad_enabled()) or in_transform():
        return False
    return any(each.requires_grad for each in module.parameters())
