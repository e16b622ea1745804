"""With no wrapper to say so: which of the process's modules hold a set of parameters."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from gradaudit.hooks import live
from gradaudit.torch_internals.compiler import compiled_inside
from gradaudit.torch_internals.modes import in_transform
from gradaudit.torch_internals.modules import child_table, parameter_table

# After so many new modules the index is made anew, without those that are gone.
_MOST_INDEXED = 50_000


class Roots:
    """An index from each parameter to its modules, and from each module to its parents."""

    def __init__(self) -> None:
        # The script has many optimizers. Then only new modules are indexed, while that will do.
        self.crowded = False
        self._above: dict[int, list[weakref.ref[nn.Module]]] = {}
        self._ages: dict[int, int] = {}
        self._indexed = 0

    def of(self, parameters: Iterable[Tensor]) -> list[nn.Module]:
        """The fewest outermost modules that cover them, oldest first."""
        chosen = {id(each): each for each in self.of_each(parameters).values()}
        return sorted(chosen.values(), key=lambda each: self._ages[id(each)])

    def of_each(self, parameters: Iterable[Tensor]) -> dict[int, nn.Module]:
        """By the id of each parameter that some module holds."""
        wanted = {id(each): each for each in parameters if isinstance(each, nn.Parameter)}
        if not wanted:
            return {}
        if self.crowded and self._indexed < _MOST_INDEXED:
            self._index(live.take_new_modules())
            if len(roots := self._search(wanted)) == len(wanted):
                return roots
        live.take_new_modules()
        self._above, self._ages, self._indexed = {}, {}, 0
        self._index(live.modules())
        self._indexed = 0
        return self._search(wanted)

    def _index(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            self._indexed += 1
            self._ages[id(module)] = len(self._ages) + self._indexed
            for each in () if is_mere_wrapper(module) else _below(module):
                self._above.setdefault(id(each), []).append(weakref.ref(module))

    def _search(self, wanted: Iterable[int]) -> dict[int, nn.Module]:
        @functools.cache
        def holds(module: int) -> set[int]:
            return set(map(id, _below(modules[module])))

        # By the id of each outermost module: the wanted parameters below it.
        covered: dict[int, set[int]] = defaultdict(set)
        modules: dict[int, nn.Module] = {}
        for key in wanted:
            pending, seen = [key], {key}
            while pending:
                inner = pending.pop()
                above = (each() for each in self._above.get(inner, ()))
                modules |= (found := {id(each): each for each in above if each is not None})
                parents = {each for each in found if inner in holds(each)}
                if not parents and inner != key:
                    covered[inner].add(key)
                pending += parents - seen
                seen |= parents
        roots: dict[int, nn.Module] = {}
        for key in sorted(covered, key=lambda each: (-len(covered[each]), self._ages[each])):
            roots |= dict.fromkeys(covered[key] - roots.keys(), modules[key])
        return roots


def _below(module: nn.Module) -> list[object]:
    children = (unwrapped(each) for each in child_table(module).values() if each is not None)
    return [*children, *parameter_table(module).values()]


def is_mere_wrapper(module: nn.Module) -> bool:
    return unwrapped(module) is not module


def unwrapped(module: nn.Module) -> nn.Module:
    """The user's module inside `DataParallel` and `torch.compile`."""
    children = child_table(module)
    wraps = isinstance(module, nn.DataParallel) or _is_megatrons_wrapper(type(module))
    inner = children.get("module") if wraps else None
    if inner is None and children:
        inner = compiled_inside(module)
    return module if inner is None else unwrapped(inner)


def _is_megatrons_wrapper(kind: type) -> bool:
    names = ("DistributedDataParallel", "Float16Module")
    return kind.__name__ in names and kind.__module__.startswith("megatron.")


def is_training(module: nn.Module) -> bool:
    """Whether a call of it now looks like a forward that a backward will follow."""
    if not (module.training and torch.is_grad_enabled()) or in_transform():
        return False
    return any(each.requires_grad for each in module.parameters())
