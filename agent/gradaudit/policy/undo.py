"""Taking back the update of an optimizer that the script has written itself."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradaudit.hooks.live import parameters_of
from gradaudit.tensors import nested

# The weights and the optimizer's state are copied before each update, if they are no larger.
MAX_COPIED_BYTES = 256 << 20


class BeforeUpdate:
    def __init__(self, optimizer: Optimizer, tensors: list[Tensor]) -> None:
        self._optimizer = optimizer
        self._values = [(each, each.data, each.detach().clone()) for each in tensors]
        self._state = {key: _shallow(state) for key, state in optimizer.state.items()}
        self._groups = [dict(group) for group in optimizer.param_groups]
        self._attributes = {k: v for k, v in vars(optimizer).items() if type(v) in (int, float)}

    @classmethod
    def of(cls, optimizer: Optimizer) -> "BeforeUpdate | None":
        state = nested.find(list(optimizer.state.values()), longest=nested.ANY_LENGTH)
        tensors = [*parameters_of(optimizer), *state]
        size = sum(each.numel() * each.element_size() for each in tensors)
        return cls(optimizer, tensors) if size <= MAX_COPIED_BYTES else None

    def restore(self) -> None:
        optimizer = self._optimizer
        with torch.no_grad():
            for tensor, memory, value in self._values:
                tensor.data = memory.copy_(value)
        optimizer.state.clear()
        optimizer.state.update(self._state)
        for group, before in zip(optimizer.param_groups, self._groups, strict=False):
            group.clear()
            group.update(before)
        vars(optimizer).update(self._attributes)


def _shallow(state: Any) -> Any:
    if not isinstance(state, dict):
        return state
    return {key: copy.copy(each) if isinstance(each, list) else each for key, each in state.items()}
