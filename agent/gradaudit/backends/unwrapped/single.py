"""Training in one process, with no wrapper. A step is an update, and nothing is reduced."""

import operator
import weakref
from collections.abc import Iterable, Sequence, Set
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradaudit.hooks import live
from gradaudit.measure.measurement import MAIN_GRAD, EachGradient, Scan, gradient_getter
from gradaudit.model.backend import Backend
from gradaudit.model.network import Network
from gradaudit.model.roots import Roots
from gradaudit.notices import decline
from gradaudit.torch_internals.tensors import (
    gradient_stamps,
    has_plain_values,
    is_dtensor,
    version_of,
)

# With more optimizers than this, as one to each parameter, those of one module share a model.
FEW_OPTIMIZERS = 8
# It lets a step go through thousands of gradients with no Python code for each.
_GRADIENT = operator.attrgetter("grad")

# For each root module, by the name of a parameter: its step when its last audit ended.
_steps_so_far: "weakref.WeakKeyDictionary[nn.Module, dict[str, int]]" = weakref.WeakKeyDictionary()


class SingleProcess(Backend):
    may_be_judged_late = True

    def __init__(self, network: Network, *, from_the_start: bool = False) -> None:
        """Under a new optimizer a model's steps count on, unless `from_the_start`."""
        super().__init__(network)
        if not from_the_start:
            known = (_steps_so_far.get(root, {}) for root in network.roots)
            names = network.parameters
            self.step = max((each.get(name, 0) for each in known for name in names), default=0)
        self._parameters = list(network.parameters.values())
        self._look_for_main_grad()
        # Those whose gradients show that a backward has reached the model.
        self._telling = self._parameters
        self._had_roots = bool(network.roots)
        # Empty if no gradient was there before the backward under way.
        self._before: list[int] = []
        self._rounds = 0
        # By the id of each optimizer: its updates, and the round of the latest.
        self._updates: dict[int, tuple[int, int]] = {}
        # The round of the latest update by any of them.
        self._updated_in = -1
        # A weight's version after the latest backward, until an update has been seen.
        self._version: int | None = None
        self._sees_updates = False
        self._unseen_updates = 0

    def is_dropped(self) -> bool:
        return self._had_roots and not self.network.roots

    def trains(self, parameter: Tensor) -> bool:
        """A script with no optimizer may update any tensor by hand."""
        if id(parameter) in self.network.names:
            return True
        optimized = live.optimized_ids()
        registered = (each is parameter for each in self.network.named_tensors().values())
        return id(parameter) in optimized or not self._is_optimized(optimized) or any(registered)

    def _is_optimized(self, optimized: set[int]) -> bool:
        return not optimized.isdisjoint(self.network.names)

    def close(self) -> None:
        for root in self.network.roots:
            _steps_so_far.setdefault(root, {}).update(
                dict.fromkeys(self.network.parameters, self.step)
            )

    def note_forward(self) -> None:
        self.syncing = torch.is_grad_enabled()
        if self._version is not None and self.syncing:
            # An update by hand, or inside compiled code, is not seen.
            written = version_of(self._trained_weight()) != self._version
            if written or not self._is_optimized(live.optimized_ids()):
                self.step, self._version = self.step + 1, None
                self._unseen_updates += 1

    def _trained_weight(self) -> Tensor:
        return next((p for p in reversed(self._parameters) if p.requires_grad), self._parameters[0])

    def _look_for_main_grad(self) -> None:
        """A script gives it to its parameters after it has built the optimizer."""
        self.network.gradient_of = gradient_of = gradient_getter(self._parameters)
        self._each = EachGradient(self._parameters, gradient_of)
        self.network.has_main_grad = any(hasattr(each, MAIN_GRAD) for each in self._parameters)

    def before_backward(self) -> None:
        if self.in_graph:
            self.in_graph = self.updates_in_backward = False
        if not self._rounds:
            self._look_for_main_grad()
        any_gradient = any(map(operator.is_not, map(_GRADIENT, self._telling), repeat(None)))
        self._before = gradient_stamps(self._telling) if any_gradient else []

    def has_gradients_to_measure(self) -> bool:
        if self.network.has_main_grad:  # A kernel adds to it unseen.
            return self.syncing
        if self._before:
            return bool(self.scans) or gradient_stamps(self._telling) != self._before
        return bool(self.scans) or any(
            map(operator.is_not, map(_GRADIENT, self._telling), repeat(None))
        )

    def sort_key(self) -> tuple[int, ...]:
        """A generator's backward also reaches the critic, whose gradients nobody has cleared."""
        return bool(self._before), self.step

    def has_unmeasured_gradients(self, optimizer: Optimizer) -> bool:
        """The script has set them itself, as from `torch.autograd.grad`."""
        self._sees_updates, self._version = True, None
        _, measured_before = self._updates.get(id(optimizer), (0, 0))
        return measured_before == self._rounds and bool(self.network.gradients())

    def note_update_in_backward(self, parameters: Sequence[Tensor]) -> None:
        self.updates_in_backward = True
        self.scans.append(EachGradient(parameters).scan())

    def take_scans(self) -> list[Scan]:
        return super().take_scans() if self.scans else [self._each.scan(self.clipping_norms)]

    def reduced_norms(self, scans: Sequence[Scan], weights_norms: Sequence[Tensor]) -> list[Tensor]:
        return []

    def finish_round(self) -> None:
        self.syncing = False
        self._rounds += 1
        if self.updates_in_backward:
            self.step, self._version = self.step + 1, None
        elif not self._sees_updates:
            self._version = version_of(self._trained_weight())

    def note_update(self, optimizer: Optimizer) -> None:
        """Optimizers that share parameters share a model, whose step is the furthest one's."""
        shared = self._updated_in == self._rounds
        # One write before the first update was a trial move, as sharpness-aware training makes.
        trial, self._unseen_updates = self._unseen_updates == 1, 0
        if (key := id(optimizer)) not in self._updates:
            self._updates[key] = (self.step - shared - trial, 0)
            weakref.finalize(optimizer, self._updates.pop, key, None).atexit = False
        count, at = self._updates[key]
        self._sees_updates, self._version = True, None
        if at != self._rounds:
            self._updates[key], self._updated_in = (count + 1, self._rounds), self._rounds
            self.step = max(self.step, count + 1)


class Group(NamedTuple):
    """The parameters of one model and the optimizers that have them, by id."""

    parameters: dict[int, Tensor]
    optimizers: set[int]


def optimizer_groups(optimizers: Sequence[Optimizer], taken: Set[int], index: Roots) -> list[Group]:
    """Optimizers that share a parameter share a model."""
    crowded = index.crowded
    roots = index.of_each(p for each in optimizers for p in live.parameters_of(each) if crowded)
    # By the id of each parameter, and in a crowd of its root too: the group that it is in.
    group_of: dict[int, Group] = {}
    for optimizer in optimizers:
        own = [each for each in live.parameters_of(optimizer) if id(each) not in taken]
        for odd in {type(each) for each in own if each.requires_grad and not readable(each)}:
            decline(f"with no wrapper, the values of a {odd.__name__} cannot be audited")
        parameters = {id(each): each for each in own if readable(each)}
        keys = {*parameters, *(id(roots.get(key)) for key in parameters if crowded)}
        found = _distinct(group_of[key] for key in keys if key in group_of)
        group, *others = found or [Group({}, set())]
        for other in others:
            group.parameters.update(other.parameters)
            group.optimizers.update(other.optimizers)
            keys |= {key for key, each in group_of.items() if each is other}
        group.parameters.update(parameters)
        group.optimizers.add(id(optimizer))
        group_of |= dict.fromkeys(keys, group)
    return _distinct(group_of.values())


def _distinct(groups: Iterable[Group]) -> list[Group]:
    return list({id(group): group for group in groups}.values())


def readable(tensor: Tensor) -> bool:
    """A lazy layer's parameters get their values in its first forward."""
    numeric = tensor.is_floating_point() or tensor.is_complex()
    return numeric and (
        has_plain_values(tensor) or is_dtensor(tensor) or nn.parameter.is_lazy(tensor)
    )
