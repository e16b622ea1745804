"""Parameters that two modules share, and the line at which they stopped sharing them."""

import weakref
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gradaudit import sites
from gradaudit.hooks.events import Reaction
from gradaudit.hooks.route import ROUTE, handle
from gradaudit.sites import Stack
from gradaudit.torch_internals.modules import child_table, parameter_table
from gradaudit.torch_internals.tensors import has_plain_values

_MOST_PARAMETERS, _MOST_TIES = 200_000, 1024
Holder = tuple["weakref.ref[nn.Module]", str]


@dataclass(eq=False, slots=True)
class Tie:
    holders: list[Holder]
    broken_at: Stack = ()
    broken_by: str = ""

    def places(self) -> list[tuple[nn.Module, str]]:
        return [(module, name) for each, name in self.holders if (module := each()) is not None]

    def is_broken(self) -> bool:
        held = [parameter_table(module).get(name) for module, name in self.places()]
        return len(held) == 2 and all(x is not None for x in held) and held[0] is not held[1]


class Ties:
    def __init__(self) -> None:
        # By the id of each parameter: where it was registered last.
        self._holders: dict[int, Holder] = {}
        self._ties: list[Tie] = []

    def clear(self) -> None:
        self._holders, self._ties = {}, []

    def any_broken(self) -> bool:
        return any(each.broken_by for each in self._ties)

    def broken(self, modules: Container[int]) -> Iterator[Tie]:
        """Those between these modules, which are given by their ids."""
        for tie in self._ties:
            inside = all(id(module) in modules for module, _ in tie.places())
            if tie.broken_by and inside and tie.is_broken():
                yield tie

    def parameter_hook(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        if not (is_dynamo_compiling() or parameter is None or ROUTE.receiver.replaying):
            handle(self._registered, module, name, parameter)

    def _registered(self, module: nn.Module, name: str, parameter: Tensor) -> None:
        before = vars(module).get("_parameters", {}).get(name) if self._ties else None
        if before is not None and before is not parameter:
            self._replaced(module, name, before, parameter)
        if len(self._holders) >= _MOST_PARAMETERS:
            self._holders.clear()
        own, earlier = (weakref.ref(module), name), self._holders.get(id(parameter))
        other = earlier[0]() if earlier else None
        self._holders[id(parameter)] = own
        if earlier and other is not None and other is not module:
            if parameter_table(other).get(earlier[1]) is parameter:
                self._ties = [*self._ties[-_MOST_TIES:], Tie([earlier, own])]

    def _replaced(self, module: nn.Module, name: str, before: Tensor, now: Tensor) -> None:
        for tie in self._ties:
            if not tie.is_broken() and any(m is module and n == name for m, n in tie.places()):
                callers = {frame.f_code.co_name for frame in sites.frames()}
                loading = "_load_from_state_dict" in callers
                # To give one name a copy is how a script unties them on purpose.
                copied = not loading and "distribute_module" not in callers and _equal(before, now)
                tie.broken_at = sites.current_stack()
                tie.broken_by = "" if copied else "Loading" if loading else "An assignment"

    def module_hook(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if not is_dynamo_compiling() and self._ties and child is not None:
            handle(self._module_replaced, child_table(parent).get(name), child)

    def _module_replaced(self, before: nn.Module | None, now: nn.Module) -> None:
        """A layer of another shape is another layer, as a classifier in place of a head is."""
        for tie in self._ties if before is not None and before is not now else ():
            for at, (holder, name) in enumerate(tie.holders):
                if holder() is before and all(each is not before for each in now.modules()):
                    old, new = (parameter_table(each).get(name) for each in (before, now))  # type: ignore[arg-type]
                    if old is not None and new is not None and old.shape == new.shape:
                        tie.holders[at] = (weakref.ref(now), name)
                        tie.broken_at = sites.current_stack()
                        tie.broken_by = "" if _equal(old, new) else "Replacing a layer"

    def conversion(self, args: Any, kwargs: Any) -> Reaction:
        """A module is about to be moved or cast, which may build new parameters."""
        ROUTE.receiver.module_converted(args, kwargs)
        if not (whole := [each for each in self._ties if not each.is_broken()]):
            return None

        def finish(_result: Any, _error: BaseException | None) -> None:
            for tie in filter(Tie.is_broken, whole):
                tie.broken_at, tie.broken_by = sites.current_stack(), "Moving or casting the model"

        return finish


def _equal(first: Tensor, second: Tensor) -> bool:
    alike = (first.shape, first.device) == (second.shape, second.device)
    readable = has_plain_values(first) and has_plain_values(second)
    return alike and readable and torch.equal(first, second.to(first.dtype))


TIES = Ties()
