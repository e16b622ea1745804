"""Parameters that take part in a model's forward although DDP does not know them."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradaudit import graph, nested
from gradaudit.host import built
from gradaudit.sites import Place
from gradaudit.watch.model import AuditedModel


class Stray(NamedTuple):
    parameter: Tensor
    model: AuditedModel
    # The line that built it, and the module that used it.
    place: Place
    how: str


class Unregistered:
    def __init__(self, models: Iterable[AuditedModel], place: Callable[[], Place]) -> None:
        self._known = {key for model in models for key in model.known_parameters}
        self._place = place
        self._forward_began = 0
        self._strays: list[Stray] = []

    def note_forward(self) -> None:
        self._forward_began = built.now()

    def note(self, model: AuditedModel, inputs: Sequence[Tensor]) -> None:
        for tensor in inputs:
            unknown = id(tensor) not in self._known and isinstance(tensor, nn.Parameter)
            if unknown and tensor.requires_grad and torch.is_grad_enabled():
                self._classify(model, tensor)

    def _classify(self, model: AuditedModel, parameter: Tensor) -> None:
        number, line = built.of(parameter)
        if any(each is parameter for each in model.root.parameters()):
            how = "was added to the model after DDP wrapped it"
        elif _in_plain_container(model.root, parameter):
            how = "is kept in a plain list or dict"
        elif number > self._forward_began:
            how = "is built inside forward"
        else:  # Another model's, or a loss's.
            return
        if not any(stray.parameter is parameter for stray in self._strays):
            place = Place((line,) if line else (), self._place().module)
            self._strays.append(Stray(parameter, model, place, how))

    def take_trained(self, roots: Sequence[Tensor]) -> list[Stray]:
        """The strays that this backward gives a gradient."""
        if not self._strays:
            return []
        reached = set(map(id, graph.leaves_of(graph.nodes_behind(roots))))
        trained = [stray for stray in self._strays if id(stray.parameter) in reached]
        self._strays = [stray for stray in self._strays if id(stray.parameter) not in reached]
        return trained


def _in_plain_container(root: nn.Module, parameter: Tensor) -> bool:
    for module in root.modules():
        for value in vars(module).values():
            if isinstance(value, list | tuple | dict) and value:
                for held in nested.find(value, nn.Module | nn.Parameter, depth=2):
                    owned = held.parameters() if isinstance(held, nn.Module) else (held,)
                    if any(each is parameter for each in owned):
                        return True
    return False
