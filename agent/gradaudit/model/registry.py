"""The models that are audited now, and which of them a call or an optimizer concerns."""

import operator
import weakref
from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from torch.optim import Optimizer

from gradaudit.hooks.live import parameters_of
from gradaudit.model.audited import AuditedModel
from gradaudit.torch_internals.tensors import storage_key

# Each model that an optimizer steps, with its share of the optimizer's parameters.
Stepped = list[tuple[AuditedModel, list[Tensor]]]
_PARAMETERS = operator.itemgetter("params")


class Models:
    def __init__(self) -> None:
        # Those that have no wrapper, so that only their parameters show when they run.
        self.unwrapped: list[AuditedModel] = []
        self._all: list[AuditedModel] = []
        self._stepped: weakref.WeakKeyDictionary[Optimizer, tuple[int, Stepped]] = (
            weakref.WeakKeyDictionary()
        )
        self._inside: weakref.WeakKeyDictionary[nn.Module, list[AuditedModel]] = (
            weakref.WeakKeyDictionary()
        )

    def __iter__(self) -> Iterator[AuditedModel]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def add(self, model: AuditedModel) -> None:
        self._become([*self._all, model])

    def remove(self, model: AuditedModel) -> None:
        self._become([each for each in self._all if each is not model])

    def note_wrapper_used(self, model: AuditedModel) -> None:
        model.backend.may_be_bypassed = False
        self._become(self._all)

    def _become(self, models: list[AuditedModel]) -> None:
        self._all = models
        self.unwrapped = [each for each in models if each.backend.is_heard_by_modules]
        self._stepped.clear()
        self._inside.clear()

    def wrapped_in(self, wrapper: object) -> AuditedModel | None:
        for model in self._all if wrapper is not None else ():
            if model.backend.wrapper() is wrapper:
                return model
        return None

    def unwrapped_in(self, module: nn.Module) -> list[AuditedModel]:
        if not self.unwrapped:
            return []
        if (found := self._inside.get(module)) is None:
            # FSDP and DDP over parts put other tensors in the place of a root's parameters.
            holding = self.unwrapped_with(module.parameters())
            found = holding or [each for each in self.unwrapped if module in each.network.roots]
            self._inside[module] = found
        return found

    def unwrapped_with(self, tensors: Iterable[Tensor]) -> list[AuditedModel]:
        ids = set(map(id, tensors))
        return [each for each in self.unwrapped if not each.network.names.keys().isdisjoint(ids)]

    def stepped_by(self, optimizer: Optimizer) -> Stepped:
        size = sum(map(len, map(_PARAMETERS, optimizer.param_groups)))
        known = self._stepped.get(optimizer)
        if known is None or known[0] != size:
            parameters = parameters_of(optimizer)
            shares = [(m, [p for p in parameters if id(p) in m.network.names]) for m in self._all]
            known = self._stepped[optimizer] = (size, [share for share in shares if share[1]])
        return known[1]

    def module_paths(self) -> dict[int, str]:
        return {k: v for model in self._all for k, v in model.network.module_paths().items()}

    def tensor_in(self, storage: int) -> tuple[str, Tensor] | None:
        """The parameter or buffer that lives in this storage, with its name, if just one does."""
        found = {
            id(tensor): (name, tensor)
            for model in self._all
            for name, tensor in (model.network.parameters | model.network.named_tensors()).items()
            if storage_key(tensor) == storage
        }
        return next(iter(found.values())) if len(found) == 1 else None
