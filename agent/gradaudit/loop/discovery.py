"""Noticing the models that no wrapper announces, and those that the script has dropped."""

import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradaudit import sites
from gradaudit.backends.unwrapped import backend_for
from gradaudit.backends.unwrapped.single import FEW_OPTIMIZERS, optimizer_groups, readable
from gradaudit.detectors.base.context import Context
from gradaudit.hooks import live
from gradaudit.hooks.route import IN_CALL, REPLAYING, ROUTE, handle
from gradaudit.loop.training_thread import TrainingThread
from gradaudit.loop.verdicts import Verdicts
from gradaudit.model.audited import AuditedModel
from gradaudit.model.backend import Backend
from gradaudit.model.network import Network
from gradaudit.model.roots import Roots, is_training
from gradaudit.notices import decline
from gradaudit.tensors import graph
from gradaudit.torch_internals.distributed import rank_and_world_size

# After this many backwards in a row that reach no known model, graphs are no longer searched.
_MAX_SEARCHES = 16
_MAX_CALLS_WITHOUT_BACKWARD = 256
# For so many backwards after a model has appeared, the loop is intercepted from its start, to
# learn whether it computes with gradients before it calls the model.
_FIRST_BACKWARDS = 2


class Discovery:
    """Each optimizer's parameters are a model. With no optimizer, what a backward reaches is."""

    def __init__(
        self,
        context: Context,
        thread: TrainingThread,
        verdicts: Verdicts,
        add: Callable[[Backend], AuditedModel],
        remove: Callable[[AuditedModel], None],
    ) -> None:
        self._models, self._recorder, self._link = context.models, context.recorder, context.link
        self._context, self._thread, self._verdicts = context, thread, verdicts
        self._add, self._remove = add, remove
        self._roots = Roots()
        self._automatic = self._abandoned = self._regrouping = False
        # `refresh` has work to do.
        self.stale = False
        # By id, the optimizers that are new, have changed or are gone. None for all of them.
        self._changed: set[int] | None = set()
        self._dropped: set[AuditedModel] = set()
        # The models that were found, by their optimizers or in a graph. The others were attached.
        self._optimized: dict[AuditedModel, set[int]] = {}
        self._without_optimizer: dict[AuditedModel, None] = {}
        self._watched: dict[int, weakref.ref[Any]] = {}
        # Modules and graphs may still bring a model to light.
        self.is_searching = False
        self._searches = self._searched = self._calls = self._measured = 0
        self.early_backwards = 0

    @property
    def _backwards(self) -> int:
        return max(self._searched, self._context.backwards)

    def set_automatic(self, automatic: bool) -> None:
        self._automatic = self.is_searching = automatic
        for model in [] if automatic else [*self._optimized, *self._without_optimizer]:
            self._remove(model)
        self.models_changed()

    def abandon(self) -> None:
        self._automatic = self.stale = False
        self._abandoned = True
        self._watched.clear()

    def model_added(self, model: AuditedModel) -> None:
        owners = [model.backend.wrapper()] if model.backend.wrapper_name else model.network.roots
        for owner in filter(lambda each: each is not None, owners):
            weakref.finalize(owner, handle, self._module_freed, weakref.ref(model)).atexit = False
        if model in self._models.unwrapped:
            self.early_backwards = _FIRST_BACKWARDS
        self.models_changed()

    def model_removed(self, model: AuditedModel) -> None:
        self._optimized.pop(model, None)
        self._without_optimizer.pop(model, None)
        self._dropped.discard(model)
        self.models_changed()

    def models_changed(self) -> None:
        if self._automatic and not self._regrouping:
            self.stale, self._changed = True, None
        ROUTE.finding_models = self._automatic or bool(self._models.unwrapped)
        ROUTE.enter(ROUTE.inside)

    def note_optimizer(self, optimizer: Optimizer) -> None:
        if live.note_optimizer(optimizer) or id(optimizer) not in self._watched:
            self.optimizer_changed(optimizer)
        self.refresh()

    def optimizer_changed(self, optimizer: Optimizer) -> None:
        if (key := id(optimizer)) not in self._watched:
            self._watched[key] = weakref.ref(
                optimizer, lambda _: handle(self._optimizer_freed, key)
            )
        if self._automatic:
            self._note_change(key)
            self.early_backwards = _FIRST_BACKWARDS
            self._recorder.record_early()
            ROUTE.enter(ROUTE.inside)

    def _note_change(self, optimizer: int) -> None:
        self.stale = True
        if self._changed is not None:
            self._changed.add(optimizer)

    def _optimizer_freed(self, key: int) -> None:
        self._watched.pop(key, None)
        if self._automatic:
            self._note_change(key)
        self._let_go()

    def _module_freed(self, reference: "weakref.ref[AuditedModel]") -> None:
        if not self._abandoned and (model := reference()) is not None and model in self._models:
            self._dropped.add(model)
            self.stale = True
            self._let_go()

    def _let_go(self) -> None:
        """Free what the script has dropped, unless the collector has interrupted torch or us."""
        files = (frame.f_code.co_filename for frame in sites.frames())
        outside = itertools.dropwhile(lambda file: not file.endswith("route.py"), files)
        # Past `handle` lies the callback, and then the frame in which the object was freed.
        interrupted = itertools.islice(outside, 2, None)
        if ROUTE.is_current() and not any(map(sites.is_torch_or_agent, interrupted)):
            self._verdicts.settle_in_time()
            self._recorder.release_step()
            self.refresh()
            ROUTE.enter(ROUTE.inside)

    def refresh(self) -> None:
        if not self.stale or ROUTE.inside & (IN_CALL | REPLAYING) or self._regrouping:
            return
        reporter = self._link.opened
        if self._automatic and reporter and reporter.rank.world_size < rank_and_world_size()[1]:
            decline("training began before the process group, so only a wrapper is audited")
            self.set_automatic(False)
        self._regrouping = True
        try:
            self.remove_dropped()
            if self._automatic:
                self._follow_optimizers()
        finally:
            self.stale = self._regrouping = False
            self._changed = set()

    def _follow_optimizers(self) -> None:
        optimizers, models = self._concerned()
        attached = (key for model in self._attached() for key in model.network.names)
        groups = optimizer_groups(optimizers, set(attached), self._roots)
        new = {frozenset(group.parameters): group for group in groups}
        for model in models:
            if (same := new.pop(frozenset(model.network.names), None)) is None:
                self._remove(model)
            else:
                self._optimized[model] = same.optimizers
        optimized = {key for group in groups for key in group.parameters}
        for model in list(self._without_optimizer):
            if not optimized.isdisjoint(model.network.names):
                self._remove(model)
        for group in new.values():
            self._optimized |= dict.fromkeys(
                self._audit(group.parameters.values()), group.optimizers
            )
        self.is_searching = not self._optimized and self._backwards <= _MAX_SEARCHES

    def _attached(self) -> Iterable[AuditedModel]:
        if len(self._models) == len(self._optimized) + len(self._without_optimizer):
            return ()
        return self._models.all.keys() - self._optimized.keys() - self._without_optimizer.keys()

    def _concerned(self) -> tuple[list[Optimizer], list[AuditedModel]]:
        """The optimizers to group anew, and their models so far. Of many, only a few are."""
        was_crowded, self._roots.crowded = (
            self._roots.crowded,
            live.count_optimizers() > FEW_OPTIMIZERS,
        )
        if self._changed is None or not (was_crowded and self._roots.crowded):
            return live.optimizers(), list(self._optimized)
        keys, changed = set(self._changed), live.optimizers_among(self._changed)
        parameters = [each for optimizer in changed for each in live.parameters_of(optimizer)]
        models = set(self._models.unwrapped_with(parameters))
        for root in self._roots.of(parameters):
            models.update(self._models.with_root(root))
        if len(changed) < len(keys) or not models:
            models.update(
                model for model, own in self._optimized.items() if not keys.isdisjoint(own)
            )
        models &= self._optimized.keys()
        keys.update(*map(self._optimized.__getitem__, models))
        return live.optimizers_among(keys), list(models)

    def _audit(self, parameters: Iterable[Tensor]) -> list[AuditedModel]:
        parameters = list(parameters)
        backend = backend_for(Network(self._roots.of(parameters), parameters))
        if isinstance(backend, str):
            decline(backend)
            return []
        return [self._add(backend)]

    def remove_dropped(self) -> None:
        dropped, self._dropped = self._dropped, set()
        for model in dropped:
            if (
                model.backend.is_dropped()
                and model not in self._optimized
                and model in self._models
            ):
                self._remove(model)

    def notice_module(self, module: nn.Module) -> None:
        """Until a first backward, a module that is called as if to train is taken for a model."""
        if self._backwards or self._optimized:
            return
        self._calls += 1
        if self._calls > _MAX_CALLS_WITHOUT_BACKWARD:
            self.drop_untrained()
        elif not self._models.unwrapped_in(module) and is_training(module):
            known, roots = self._models.by_parameter, self._roots.of(module.parameters())
            held = {id(p): p for root in roots for p in root.parameters() if id(p) not in known}
            if parameters := list(filter(readable, held.values())):
                self._without_optimizer |= dict.fromkeys(self._audit(parameters))

    def drop_untrained(self) -> None:
        """The script was only inferring, and may want the memory of those modules back."""
        idle = not (ROUTE.inside or ROUTE.updating)
        for model in list(self._without_optimizer) if idle and not self._backwards else ():
            self._remove(model)

    def after_backward(self, roots: list[Tensor], reached_a_model: bool) -> list[AuditedModel]:
        """Return the model that this backward has brought to light, if there is one.

        One that is updated by hand may first show in a backward that reaches another too.
        """
        # A model that only this search finds is measured once. Any other round ends the row.
        in_a_row = not reached_a_model and self._context.backwards <= self._measured
        self._searches = self._searches * in_a_row + (not reached_a_model)
        self._measured = self._context.backwards
        self._searched += 1
        self.is_searching &= self._backwards <= _MAX_SEARCHES
        if not self._automatic or (reached_a_model and not self.is_searching):
            return []
        if self._searches > _MAX_SEARCHES:
            if not live.count_optimizers():
                decline("gradients of tensors that are made anew for each backward are not audited")
            return []
        leaves = graph.leaves_of(graph.nodes_behind(roots))
        leaves = [p for p in leaves if id(p) not in self._models.by_parameter and readable(p)]
        weights = [each for each in leaves if isinstance(each, nn.Parameter)]
        if not (
            parameters := weights or ([] if live.count_optimizers() or reached_a_model else leaves)
        ):
            return []
        for model in [each for each in self._without_optimizer if not each.network.roots]:
            self._remove(model)
        found = self._audit(parameters)
        self._without_optimizer |= dict.fromkeys(found)
        self._measured += 1
        return found

    def between_backwards(self) -> None:
        self.early_backwards = max(0, self.early_backwards - 1)
        accumulating = any(model.backend.accumulating for model in self._recorder.log.unreduced)
        wanted = self.early_backwards or self._recorder.log.slots.began_late
        if wanted and (accumulating or self._models.unwrapped):
            self._recorder.record_early()
