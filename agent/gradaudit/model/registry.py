"""The models that are audited now, and which of them a call or an optimizer concerns.

Each question costs the same however many models there are.
"""

import inspect
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradaudit.hooks.live import parameters_of
from gradaudit.measure.weight_copies import WeightCopier
from gradaudit.model.audited import AuditedModel
from gradaudit.model.keys import note_rate
from gradaudit.sites import owner_of
from gradaudit.torch_internals.tensors import storage_key

_PARAMETERS = operator.itemgetter("params")


class AuditedOptimizer:
    """What is known of an optimizer. It does not keep that alive."""

    def __init__(self, reference: "weakref.ref[Optimizer]") -> None:
        self.reference = reference
        code = getattr(inspect.unwrap(type(self.optimizer).step), "__code__", None)
        self.is_the_scripts_own = code is not None and owner_of(code.co_filename) == "user"
        # How many parameters it had, and how often the models had changed, when it was looked at.
        self.layout = (-1, -1)
        # Each model that it steps, and the same with that model's share of the parameters.
        self.models: list[AuditedModel] = []
        self.shares: list[tuple[AuditedModel, list[Tensor]]] = []
        self.weights = WeightCopier(())
        # The steps that it has made, and the size of its state before the latest.
        self.count = self.state_size = 0
        # What each detector keeps about it.
        self.notes: dict[object, Any] = {}

    @property
    def optimizer(self) -> Optimizer:
        """For as long as one of its calls is under way."""
        optimizer = self.reference()
        assert optimizer is not None
        return optimizer


class Models:
    def __init__(self) -> None:
        self.all: dict[AuditedModel, None] = {}
        # Those that have no wrapper, so that only their modules and parameters show when they run.
        self.unwrapped: dict[AuditedModel, None] = {}
        self.by_parameter: dict[int, list[AuditedModel]] = {}
        self.by_wrapper: dict[int, AuditedModel] = {}
        self._by_root: dict[int, list[AuditedModel]] = {}
        self.optimizers: dict[int, AuditedOptimizer] = {}
        self._inside: dict[int, tuple[weakref.ref[nn.Module], list[AuditedModel]]] = {}
        self._changes = 0
        # Called with a model that an optimizer has come to step.
        self.on_new_optimizer: Callable[[AuditedModel], None] = lambda model: None

    def __iter__(self) -> Iterator[AuditedModel]:
        return iter(list(self.all))

    def __len__(self) -> int:
        return len(self.all)

    def __contains__(self, model: object) -> bool:
        return model in self.all

    def add(self, model: AuditedModel) -> None:
        self.all[model] = None
        if model.backend.is_known_by_its_modules:
            self.unwrapped[model] = None
        if (wrapper := model.backend.wrapper()) is not None:
            self.by_wrapper[id(wrapper)] = model
        for table, keys in self._indexes(model):
            for key in keys:
                table.setdefault(key, []).append(model)
        self._changed()

    def remove(self, model: AuditedModel) -> None:
        self.all.pop(model, None)
        self.unwrapped.pop(model, None)
        self.by_wrapper = {key: each for key, each in self.by_wrapper.items() if each is not model}
        for table, keys in self._indexes(model):
            for key in keys:
                table[key] = [each for each in table.get(key, ()) if each is not model]
                if not table[key]:
                    del table[key]
        for known in list(self.optimizers.values()):
            if model in known.models:
                known.models, known.shares, known.weights = [], [], WeightCopier(())
        self._changed()

    def _indexes(self, model: AuditedModel) -> list[tuple[dict[int, Any], Iterable[int]]]:
        return [(self.by_parameter, model.network.names), (self._by_root, model.network.root_ids)]

    def note_wrapper_used(self, model: AuditedModel) -> None:
        model.backend.may_be_bypassed = False
        if not model.backend.is_known_by_its_modules:
            self.unwrapped.pop(model, None)
        self._changed()

    def _changed(self) -> None:
        self._changes += 1
        self._inside.clear()

    def wrapped_in(self, wrapper: object) -> AuditedModel | None:
        model = self.by_wrapper.get(id(wrapper))
        return model if model is not None and model.backend.wrapper() is wrapper else None

    def with_root(self, module: object) -> list[AuditedModel]:
        """The models of which it is the wrapper, or one of the outermost modules."""
        found = [each for each in self._by_root.get(id(module), ()) if module in each.network.roots]
        return [*found, *filter(None, [self.wrapped_in(module)])]

    def holding(self, module: nn.Module) -> list[AuditedModel]:
        """The models that have one of its parameters."""
        owners = filter(None, map(self.by_parameter.get, map(id, module.parameters())))
        return list(dict.fromkeys(model for each in owners for model in each))

    def unwrapped_in(self, module: nn.Module) -> list[AuditedModel]:
        known = self._inside.get(id(module))
        if known is None or known[0]() is not module:
            # FSDP and DDP over parts put other tensors in the place of a root's parameters.
            found = self.unwrapped_with(module.parameters())
            found = found or [each for each in self.with_root(module) if each in self.unwrapped]
            inside, key = self._inside, id(module)
            known = inside[key] = weakref.ref(module, lambda _: inside.pop(key, None)), found
        return known[1]

    def unwrapped_with(self, tensors: Iterable[Tensor]) -> list[AuditedModel]:
        owners = filter(None, map(self.by_parameter.get, map(id, tensors)))
        return list({model: None for each in owners for model in each if model in self.unwrapped})

    def optimizer(self, optimizer: Optimizer) -> AuditedOptimizer:
        if (known := self.optimizers.get(key := id(optimizer))) is None:
            table = self.optimizers
            reference = weakref.ref(optimizer, lambda _: table.pop(key, None))
            known = table[key] = AuditedOptimizer(reference)
        layout = sum(map(len, map(_PARAMETERS, optimizer.param_groups))), self._changes
        if layout != known.layout:
            parameters = parameters_of(optimizer)
            shares: dict[AuditedModel, list[Tensor]] = {}
            for each in parameters:
                for model in self.by_parameter.get(id(each), ()):
                    shares.setdefault(model, []).append(each)
            if layout[0] != known.layout[0] or list(shares) != known.models:
                known.models, known.shares = list(shares), list(shares.items())
                known.weights = WeightCopier(parameters)
                for model in shares:
                    model.counter.optimizers.add(optimizer)
                    note_rate(model.progress.model, optimizer)
                    self.on_new_optimizer(model)
            known.layout = layout
        return known

    def release_memory(self, model: AuditedModel) -> None:
        """Drop the views of its weights, which would keep them where they were before a move."""
        model.release_memory()
        for known in list(self.optimizers.values()):
            if model in known.models:
                known.weights = WeightCopier(parameters_of(known.optimizer))

    def module_paths(self) -> dict[int, str]:
        return {k: v for model in self.all for k, v in model.network.module_paths().items()}

    def tensor_in(self, storage: int) -> tuple[str, Tensor] | None:
        """The parameter or buffer that lives in this storage, with its name, if just one does."""
        found = {
            id(tensor): (name, tensor)
            for model in self.all
            for name, tensor in (model.network.parameters | model.network.named_tensors()).items()
            if storage_key(tensor) == storage
        }
        return next(iter(found.values())) if len(found) == 1 else None
