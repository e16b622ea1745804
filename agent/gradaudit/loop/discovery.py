"""Noticing the models that no wrapper announces, and those that the script has dropped."""

import itertools
import weakref
from collections.abc import Callable, Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from gradaudit import sites, torch_internals
from gradaudit.backends.unwrapped import backend_for
from gradaudit.backends.unwrapped.single import optimizer_groups, readable
from gradaudit.detectors.base.context import Context
from gradaudit.hooks import live
from gradaudit.hooks.events import handle
from gradaudit.loop.listening import Listening
from gradaudit.model.audited import AuditedModel
from gradaudit.model.backend import Backend
from gradaudit.model.network import Network
from gradaudit.model.roots import is_training, roots_of
from gradaudit.notices import decline
from gradaudit.tensors import graph
from gradaudit.torch_internals.distributed import rank_and_world_size

# After this many backwards in a row that reach no known model, graphs are no longer searched.
_MAX_SEARCHES = 16
_MAX_CALLS_WITHOUT_BACKWARD = 256
# For so many backwards the loop is heard from its start, to learn whether it needs to be.
_FIRST_BACKWARDS = 2


class Discovery:
    """Each optimizer's parameters are a model. With no optimizer, what a backward reaches is."""

    def __init__(
        self,
        context: Context,
        listening: Listening,
        add: Callable[[Backend], AuditedModel],
        remove: Callable[[AuditedModel], None],
    ) -> None:
        self._models, self._recorder = context.models, context.recorder
        self._listening, self._link = listening, context.link
        self._add, self._remove = add, remove
        self._automatic = self._stale = False
        # The models that were found, by an optimizer or in a graph. The others were attached.
        self._optimized: list[AuditedModel] = []
        self._without_optimizer: list[AuditedModel] = []
        self._watched: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._searches = self._backwards = self._calls = 0

    @property
    def active(self) -> bool:
        return self._automatic or bool(self._models.unwrapped)

    def set_automatic(self, automatic: bool) -> None:
        self._automatic = self._stale = automatic
        for model in [] if automatic else [*self._optimized, *self._without_optimizer]:
            self._remove(model)
        self.models_changed()

    def abandon(self) -> None:
        self._automatic = self._stale = False

    def models_changed(self) -> None:
        self._optimized = [each for each in self._optimized if each in self._models.unwrapped]
        self._without_optimizer = [
            each for each in self._without_optimizer if each in self._models.unwrapped
        ]
        self._stale = self._automatic
        self._listening.hear_modules(self.active)

    def claim_thread(self) -> bool:
        if self._listening.claim_thread(insist=False):
            return True
        if self._listening.outside_models():
            decline("several threads train at once, and only the first of them is audited")
        return False

    def note_optimizer(self, optimizer: Optimizer) -> None:
        if live.note_optimizer(optimizer):
            self.optimizer_changed(optimizer)
        self.refresh()

    def optimizer_changed(self, optimizer: Optimizer) -> None:
        if self._automatic:
            self._stale = True
            if optimizer not in self._watched:
                self._watched.add(optimizer)
                weakref.finalize(optimizer, handle, self._optimizer_freed).atexit = False
            self.between_steps()

    def _optimizer_freed(self) -> None:
        """Let go of its parameters at once, unless the collector has interrupted torch or us."""
        self._stale = self._automatic
        files = (frame.f_code.co_filename for frame in sites.frames())
        interrupted = itertools.dropwhile(lambda file: not file.endswith("weakref.py"), files)
        if self._listening.hears() and not any(map(sites.is_torch_or_agent, interrupted)):
            self.refresh()

    def refresh(self) -> None:
        if self._stale and self._listening.on_training_thread() and self._recorder.open is None:
            reporter = self._link.opened
            if reporter and reporter.rank.world_size < rank_and_world_size()[1]:
                decline("training began before the process group, so only a wrapper is audited")
                self.set_automatic(False)
                return
            try:
                self._follow_optimizers()
            finally:
                self._stale = False

    def _follow_optimizers(self) -> None:
        self.remove_dropped()
        found = {*self._optimized, *self._without_optimizer}
        attached = {key for each in self._models if each not in found for key in each.network.names}
        groups = optimizer_groups(live.optimizers(), attached)
        optimized = {key for group in groups for key in group}
        new = {frozenset(group): group for group in groups}
        for model in list(self._optimized):
            if new.pop(frozenset(model.network.names), None) is None:
                self._remove(model)
        for model in list(self._without_optimizer):
            if not optimized.isdisjoint(model.network.names):
                self._remove(model)
        for group in new.values():
            self._optimized += self._audit(group.values())

    def _audit(self, parameters: Iterable[Tensor]) -> list[AuditedModel]:
        parameters = list(parameters)
        backend = backend_for(Network(roots_of(parameters), parameters))
        if isinstance(backend, str):
            decline(backend)
            return []
        return [self._add(backend)]

    def remove_dropped(self) -> None:
        for model in [each for each in self._models if each.backend.is_dropped()]:
            if model not in self._optimized:
                self._remove(model)

    def notice_module(self, module: nn.Module) -> None:
        """Until a first backward, a module that is called as if to train is taken for a model."""
        if not self._automatic or self._backwards or self._optimized:
            return
        self._calls += 1
        if self._calls > _MAX_CALLS_WITHOUT_BACKWARD:
            self.drop_untrained()
        elif not self._models.unwrapped_in(module) and is_training(module):
            roots = roots_of(module.parameters())
            known = {key for model in self._models for key in model.network.names}
            held = {id(p): p for root in roots for p in root.parameters() if id(p) not in known}
            if parameters := list(filter(readable, held.values())):
                self._without_optimizer += self._audit(parameters)

    def drop_untrained(self) -> None:
        """The script was only inferring, and may want the memory of those modules back."""
        if self._without_optimizer and not self._backwards and self._listening.idle():
            for model in list(self._without_optimizer):
                self._remove(model)

    def after_backward(self, roots: list[Tensor], reached_a_model: bool) -> list[AuditedModel]:
        """Return the model that this backward has brought to light, if there is one."""
        self._searches = 0 if reached_a_model else self._searches + 1
        self._backwards += 1
        # A model that is updated by hand may first show in a backward that reaches another too.
        first = self._backwards <= _MAX_SEARCHES and not self._optimized
        if not self._automatic or (reached_a_model and not first):
            return []
        optimizers = live.optimizers()
        if self._searches > _MAX_SEARCHES:
            if not optimizers:
                decline("gradients of tensors that are made anew for each backward are not audited")
            return []
        known = {key for model in self._models for key in model.network.names}
        leaves = graph.leaves_of(graph.nodes_behind(roots))
        leaves = [each for each in leaves if id(each) not in known and readable(each)]
        weights = [each for each in leaves if isinstance(each, nn.Parameter)]
        if not (parameters := weights or ([] if optimizers or reached_a_model else leaves)):
            return []
        for model in [each for each in self._without_optimizer if not each.network.roots]:
            self._remove(model)
        found = self._audit(parameters)
        self._without_optimizer += found
        return found

    def between_backwards(self, keeps_graph: bool) -> None:
        # With no optimizer, nothing else will say when the script is done with a model.
        if self._without_optimizer and not keeps_graph:
            self._recorder.release_modules()
        accumulating = any(model.backend.accumulating for model in self._recorder.unreduced)
        if accumulating or self._models.unwrapped:
            self.between_steps()

    def between_steps(self) -> None:
        new = self._stale or any(each.rounds < _FIRST_BACKWARDS for each in self._models.unwrapped)
        wanted = new or self._recorder.tape.began_late
        if wanted and torch_internals.has(torch_internals.REPLAY):
            self._recorder.listen_early()
            self._listening.refresh()
