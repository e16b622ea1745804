"""Optimizer steps: which models they touch, and what they say about how a model is trained."""

import weakref
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradaudit.watch.model import AuditedModel

Touched = list[tuple[AuditedModel, list[Tensor]]]


class Updates:
    def __init__(self) -> None:
        self._touched: weakref.WeakKeyDictionary[Optimizer, tuple[int, Touched]] = (
            weakref.WeakKeyDictionary()
        )
        self._backwards = 0
        self._backwards_at_update: dict[AuditedModel, int] = {}
        # Updates, each after a backward of its own, since the wrapper's forward last ran.
        self._without_forward: dict[AuditedModel, int] = defaultdict(lambda: 2)

    def models_changed(self, gone: AuditedModel | None = None) -> None:
        self._touched.clear()
        if gone is not None:
            self._backwards_at_update.pop(gone, None)
            self._without_forward.pop(gone, None)

    def touched_by(self, optimizer: Optimizer, models: Iterable[AuditedModel]) -> Touched:
        size = sum(len(group["params"]) for group in optimizer.param_groups)
        known = self._touched.get(optimizer)
        if known is None or known[0] != size:
            parameters = parameters_of(optimizer)
            shares = [(m, [each for each in parameters if id(each) in m.names]) for m in models]
            known = self._touched[optimizer] = (size, [share for share in shares if share[1]])
        return known[1]

    def note_forward(self, model: AuditedModel) -> None:
        if torch.is_grad_enabled():
            self._without_forward[model] = 0

    def note_backward(self) -> None:
        self._backwards += 1

    def bypasses_wrapper(self, model: AuditedModel) -> bool:
        """Call it before an update. Two updates from one forward are not yet a habit."""
        if self._backwards_at_update.get(model, 0) == self._backwards or model.sharded:
            return False
        self._backwards_at_update[model] = self._backwards
        self._without_forward[model] += 1
        reduced = model.step > (model.last_update.step + 1 if model.last_update else 0)
        return self._without_forward[model] > 2 and not reduced


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
