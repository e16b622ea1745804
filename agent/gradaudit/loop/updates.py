"""The optimizer's step, and what the script does to gradients before it."""

import functools
import itertools
import time
from threading import get_ident
from types import FunctionType, MethodType
from typing import Any

from torch.optim import Optimizer

from gradaudit.detectors.base.detector import Detector
from gradaudit.guard import guard
from gradaudit.hooks.captures import in_graph_capture
from gradaudit.hooks.events import Finish, Reaction
from gradaudit.hooks.patching import around
from gradaudit.hooks.route import HIDDEN, IN_BACKWARD, IN_OPERATION, IN_WRAPPER, ROUTE
from gradaudit.hooks.wrappers import AFTER_HOOKS, BEFORE_LATER_HOOKS
from gradaudit.loop.backward import Backwards
from gradaudit.loop.other_threads import OtherThreads
from gradaudit.loop.parts import Handlers, Parts
from gradaudit.model.audited import AuditedModel
from gradaudit.model.registry import AuditedOptimizer
from gradaudit.model.updates import Update
from gradaudit.record.log import Write
from gradaudit.record.phases import AFTER_BACKWARD, BEFORE_MODEL, OPTIMIZER
from gradaudit.torch_internals import optimizers as internals
from gradaudit.torch_internals.engine import next_node_number, running_backward

# The learning rates of so many groups are kept for each update.
_GROUPS = 8
_CLOSURES = (FunctionType, MethodType, functools.partial)


class Updates(Handlers):
    def __init__(self, parts: Parts, backwards: Backwards) -> None:
        super().__init__(parts)
        self._backwards = backwards
        self.other_threads = OtherThreads()
        self._updates = 0
        self._awaiting_hooks: int | None = None
        # The models whose gradients the script may have changed since their backward.
        self._touched: list[AuditedModel] = []

    def optimizer_changed(self, optimizer: Any) -> None:
        self._discovery.optimizer_changed(optimizer)

    def zero_grad(self, args: Any, kwargs: Any) -> None:
        if not _is_followed():
            return
        if self._verdicts.pending is not None:
            self._verdicts.poll()
        if isinstance(owner := args[0], Optimizer):
            cleared = self._known(owner).models
        else:
            cleared = self._models.with_root(owner)
        for model in cleared:
            if model.backend.accumulating:
                self._recorder.discard_accumulated(model)
            if self._policy.engaged:
                self._policy.gradients_cleared(model)
            if self._followers[Detector.gradients_cleared]:
                self._detectors.tell_about((model,), Detector.gradients_cleared, model)
        if ROUTE.on:
            ROUTE.enter(ROUTE.inside | HIDDEN)

    def scaler_step(self, args: Any, kwargs: Any) -> Reaction:
        """The optimizer's hooks do not run when the scaler leaves its step out."""
        optimizer, before = args[1] if len(args) > 1 else kwargs["optimizer"], self._updates
        if not _is_followed():
            return None
        if self._log.phase.touched and internals.has_yet_to_unscale(args[0]):
            for model in self._known(getattr(optimizer, "optimizer", optimizer)).models:
                self._were_written(model, still_scaled=True)
        _set_updating(True)

        def finish(_result: Any, error: BaseException | None) -> None:
            ROUTE.updating, self._backwards.scaled_losses = False, 0
            if self._updates == before and error is None:
                self._left_out(self._known(getattr(optimizer, "optimizer", optimizer)))

        return finish

    def _left_out(self, update: AuditedOptimizer) -> None:
        self._verdicts.settle()  # The scaler has waited already.
        for model in update.models:
            self._policy.after_update(model)
            model.backend.note_update(update.optimizer)
            model.updates.note_left_out(model.step - 1)
            model.update_progress()
        self._policy.update_ended(update)
        self._detectors.tell_about(update.models, Detector.update_left_out, update)
        self._next_step(update)

    def _next_step(self, update: AuditedOptimizer) -> None:
        if self._records:
            self._log.begin_phase(BEFORE_MODEL, update.models)
        if self._discovery.early_backwards or self._log.slots.began_late:
            self._recorder.record_early()
        if self._verdicts.pending is not None and not ROUTE.wants_context:
            self._verdicts.settle()  # The script could change the weights unseen.

    def before_update(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if ROUTE.inside & IN_BACKWARD:
            for model, parameters in self._models.optimizer(optimizer).shares:
                model.backend.note_update_in_backward(parameters)
        if not _is_followed():
            if in_graph_capture():
                ROUTE.receiver.captured_update(optimizer)
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not isinstance(closure, _CLOSURES):
            if len(internals.GLOBAL_HOOKS) > 1 or internals.hooks_before_step(optimizer):
                self._wait_for_hooks(optimizer)
            else:
                self._gradients_ready(optimizer)
            return None
        _set_updating(True)
        intercepted = around(closure, functools.partial(self._closure_called, optimizer))
        if len(args) > 1:
            return (args[0], intercepted, *args[2:]), kwargs
        return args, kwargs | {"closure": intercepted}

    def _wait_for_hooks(self, optimizer: Optimizer) -> None:
        """The script's own hooks may yet change the gradients, so ours goes behind them."""
        _set_updating(False)
        self._awaiting_hooks = id(optimizer)
        internals.put_step_hook_last(optimizer, AFTER_HOOKS)

    def after_step_hooks(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._awaiting_hooks == id(optimizer):
            self._awaiting_hooks = None
            self._gradients_ready(optimizer)

    def _closure_called(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Reaction:
        """The forward and the backward lie inside `step`, as under Lightning or with L-BFGS."""
        _set_updating(False)
        return lambda _result, error: None if error else self._gradients_ready(optimizer)

    def _gradients_ready(self, optimizer: Optimizer) -> None:
        ROUTE.updating, ROUTE.in_own_update = True, False
        ROUTE.enter(ROUTE.inside)
        update, phase, unseen = self._known(optimizer), self._log.phase, []
        update.state_size = len(optimizer.state)
        for model in update.models:
            if model.backend.has_unmeasured_gradients(optimizer):
                unseen.append(model)
        if unseen:
            self._verdicts.measure(unseen, None)
            self._recorder.end_backward(unseen, keeps_graph=False)
        self._touched = [*(unseen if phase.name == AFTER_BACKWARD else update.models)]
        if phase.name == AFTER_BACKWARD and (
            phase.touched or phase.touched_more or phase.cut_short
        ):
            self._check_gradients([model for model in update.models if model not in unseen])
        if self._verdicts.pending is not None:
            self._verdicts.before_update(update)
        if self._followers[Detector.before_update]:
            self._detectors.tell_about(update.models, Detector.before_update, update)
        if self._policy.engaged:
            self._policy.before_update(update)
        for model in update.models:
            if model.backend.reduces_later:
                self._check_reduced_by_hand(model, update.is_the_scripts_own)
        if update.is_the_scripts_own:
            self._record_update(update)
        elif internals.hooks_after_step(optimizer):
            internals.put_first_after_step(optimizer, BEFORE_LATER_HOOKS)

    def before_later_hooks(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if _is_followed():
            self._record_update(self._known(optimizer))

    def _record_update(self, update: AuditedOptimizer) -> None:
        if self._records:
            self._log.begin_phase(OPTIMIZER, update.models)
        ROUTE.in_own_update = True
        ROUTE.enter(ROUTE.inside)

    def _check_gradients(self, models: list[AuditedModel]) -> None:
        for model in models:
            if self._were_written(model, still_scaled=False):
                self._touched.append(model)
                if model.measured_healthy and not model.backend.reduces_later:
                    self._look_at_gradients(model)

    def _were_written(self, model: AuditedModel, *, still_scaled: bool) -> bool:
        """If the script may have changed its gradients, the verdict on them cannot wait."""
        if written := self._log.phase.may_have_written(model.network.gradients):
            self._verdicts.settle()
            self._detectors.tell_about((model,), Detector.gradients_written, model, still_scaled)
        return written

    def _check_reduced_by_hand(self, model: AuditedModel, own: bool) -> None:
        """An optimizer of the script's own may do the reducing, so its update is judged instead."""
        left_to_scaler = model.progress.loss_scale >= 1
        if not left_to_scaler and (not own or self._policy.must_see_gradients()):
            self._look_at_gradients(model)

    def _look_at_gradients(self, model: AuditedModel) -> None:
        if names := model.gradients_made_nonfinite():
            event = Detector.gradients_made_nonfinite
            diagnose = functools.partial(self._detectors.tell, event, model, names)
            self._policy.gradients_made_nonfinite(model, diagnose)

    def _check_weights(self, update: AuditedOptimizer) -> None:
        """Now, while the gradients that the optimizer has used are still there."""
        for model in update.models:
            unjudged = model.measured_healthy or model.backend.reduces_later
            if unjudged and (names := model.weights_made_nonfinite()):
                event = Detector.weights_made_nonfinite
                diagnose = functools.partial(self._detectors.tell, event, model, names)
                self._policy.weights_made_nonfinite(model, diagnose)

    def after_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if _is_followed():
            update = self._models.optimizers.get(id(optimizer)) if ROUTE.updating else None
            self._updated(update or self._known(optimizer), optimizer)
        elif get_ident() != ROUTE.thread and running_backward() == -1 and not in_graph_capture():
            self.other_threads.after_update(optimizer)

    def wrapper_update(self, wrapper: Any, optimizer: Any) -> Finish | None:
        """The optimizer has the wrapper's copies of the weights, so its own events say nothing."""
        if (model := self._models.wrapped_in(wrapper)) is None:
            return None
        update = self._models.optimizer(optimizer)
        update.models, update.shares = [model], [(model, model.all_parameters)]
        try:
            self._verdicts.measure([model], guard(model.backend.own_loss_scale))
        finally:
            self._recorder.end_backward([model], keeps_graph=False)
        self._policy.drop_if_spiked(model)
        self._touched = [model]
        ROUTE.enter(ROUTE.inside | HIDDEN | IN_WRAPPER)
        return lambda _result, error: None if error else self._updated(update, optimizer)

    def _updated(self, update: AuditedOptimizer, optimizer: Optimizer) -> None:
        policy, stack = self._policy, self._recorder.sites.stack()
        try:
            self._updates += 1
            update.count += 1
            written = (next_node_number(), stack, None, update.reference)
            self._log.writes.append(tuple.__new__(Write, written))
            rates = list(map(dict.get, optimizer.param_groups[:_GROUPS], itertools.repeat("lr")))
            settings = update.is_the_scripts_own, rates, id(optimizer.state), update.state_size
            for model, parameters in update.shares:
                backend = model.backend
                applied = not policy.engaged or policy.after_update(model)
                backend.note_update(optimizer)
                fields = (update.reference, stack, backend.step - 1, time.time(), *settings)
                model.updates.note(tuple.__new__(Update, fields), applied)
                untouched = model not in self._touched and not backend.reduces_later
                modest = model.measured_modest and model.measured_healthy and untouched
                model.finiteness.after_update(parameters, optimizer, modest)
                model.update_progress()
            if update.is_the_scripts_own and self._log.phase.name == OPTIMIZER:
                self._check_weights(update)
            if policy.engaged:
                policy.update_ended(update)
            self._detectors.tell_about(update.models, Detector.after_update, update)
            self._next_step(update)
        finally:
            ROUTE.updating, self._touched = False, []
            ROUTE.enter(ROUTE.inside)

    def _known(self, optimizer: Optimizer) -> AuditedOptimizer:
        if self._discovery.stale or id(optimizer) not in self._models.optimizers:
            self._discovery.note_optimizer(optimizer)
        return self._models.optimizer(optimizer)


def _set_updating(updating: bool) -> None:
    ROUTE.updating, ROUTE.in_own_update = updating, False
    ROUTE.enter(ROUTE.inside)


def _is_followed() -> bool:
    elsewhere = get_ident() != ROUTE.thread or in_graph_capture()
    return not (elsewhere or ROUTE.inside & (IN_BACKWARD | IN_OPERATION | IN_WRAPPER))
