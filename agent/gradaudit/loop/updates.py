"""The optimizer's step, and the clearing of gradients."""

import functools
import math
from numbers import Real
from types import FunctionType, MethodType
from typing import Any

from torch.optim import Optimizer

from gradaudit import sites, torch_internals
from gradaudit.detectors.base.detector import Detector, OptimizerStep
from gradaudit.guard import guard
from gradaudit.hooks.events import Finish, Reaction, Receiver
from gradaudit.hooks.loop_patches import AFTER_HOOKS, BEFORE_LATER_HOOKS
from gradaudit.hooks.patching import around
from gradaudit.loop.backward import Backwards
from gradaudit.loop.parts import Parts
from gradaudit.model.audited import AuditedModel
from gradaudit.model.updates import is_the_scripts_own
from gradaudit.record.trail import AFTER_BACKWARD, BEFORE_MODEL, OPTIMIZER
from gradaudit.torch_internals.modes import in_graph_capture
from gradaudit.torch_internals.optimizers import (
    has_hooks_after_step,
    has_later_step_hooks,
    put_first_after_step,
    put_step_hook_last,
)


class Updates(Receiver):
    def __init__(self, parts: Parts, backwards: Backwards) -> None:
        context, detectors, self._policy, _, self._listening, self._discovery = parts
        self._tell = detectors.tell
        self._models = context.models
        self._recorder = context.recorder
        self._backwards = backwards
        self._records = torch_internals.has(torch_internals.REPLAY)
        self._updates = 0
        self._awaiting_hooks: int | None = None
        self._inside_wrapper = False
        # The models whose gradients reach the update under way as their backward left them.
        self._untouched: list[AuditedModel] = []

    def optimizer_changed(self, optimizer: Any) -> None:
        self._discovery.optimizer_changed(optimizer)

    def zero_grad(self, args: Any, kwargs: Any) -> Reaction:
        owner = args[0]
        if not self._follows():
            return None
        if isinstance(owner, Optimizer):
            cleared = [model for model, _ in self._step_of(owner).models]
        else:
            whole = (m for m in self._models if owner in (m.backend.wrapper(), *m.network.roots))
            cleared = list(whole)
        for model in cleared:
            self._recorder.discard_accumulated(model)
            self._policy.gradients_cleared(model)
            self._tell(Detector.gradients_cleared, model)
        return self._listening.unheard()

    def clipping(self, args: Any, kwargs: Any) -> Reaction:
        """It needs a record and a second look only if its limit can spoil finite gradients."""
        limit = args[1] if len(args) > 1 else kwargs.get("max_norm", kwargs.get("clip_value"))
        if not isinstance(limit, Real) or math.isnan(limit):
            return None
        # Scripts pass infinity to learn the norm. That is NaN if the norm overflows too.
        if math.isinf(limit) and not all(model.measured_modest for model in self._models):
            return None
        return self._listening.unheard()

    def scaler_step(self, args: Any, kwargs: Any) -> Reaction:
        """The optimizer's hooks do not run when the scaler leaves its step out."""
        optimizer, before = args[1] if len(args) > 1 else kwargs["optimizer"], self._updates
        if not self._follows():
            return None
        self._listening.enter_update()

        def finish(_result: Any, error: BaseException | None) -> None:
            self._listening.leave_update()
            self._backwards.forget_scaled_losses()
            if self._updates == before and error is None:
                self._left_out(self._step_of(getattr(optimizer, "optimizer", optimizer)))

        return finish

    def _left_out(self, update: OptimizerStep) -> None:
        for model, _ in update.models:
            self._policy.after_update(model)
            model.backend.note_update(update.optimizer)
            model.updates.note_left_out(model.step - 1)
            model.update_progress(with_global_step=True)
        self._policy.update_ended(update)
        self._tell(Detector.update_left_out, update)
        self._next_step()

    def _next_step(self) -> None:
        self._recorder.begin_stretch(BEFORE_MODEL, self._models)
        self._discovery.between_steps()
        self._listening.refresh()

    def before_update(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if self._listening.in_backward:
            for model, parameters in self._models.stepped_by(optimizer):
                model.backend.note_update_in_backward(parameters)
        if not self._follows():
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not isinstance(closure, FunctionType | MethodType | functools.partial):
            if has_later_step_hooks(optimizer):
                self._wait_for_hooks(optimizer)
            else:
                self._gradients_ready(optimizer)
            return None
        self._listening.enter_update()
        heard = around(closure, functools.partial(self._closure_called, optimizer))
        if len(args) > 1:
            return (args[0], heard, *args[2:]), kwargs
        return args, kwargs | {"closure": heard}

    def _wait_for_hooks(self, optimizer: Optimizer) -> None:
        """The script's own hooks may yet change the gradients, so ours goes behind them."""
        self._listening.leave_update()
        self._awaiting_hooks = id(optimizer)
        put_step_hook_last(optimizer, AFTER_HOOKS)

    def after_step_hooks(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._awaiting_hooks == id(optimizer):
            self._awaiting_hooks = None
            self._gradients_ready(optimizer)

    def _closure_called(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Reaction:
        """The forward and the backward lie inside `step`, as under Lightning or with L-BFGS."""
        self._listening.leave_update()
        return lambda _result, error: None if error else self._gradients_ready(optimizer)

    def _gradients_ready(self, optimizer: Optimizer) -> None:
        self._listening.enter_update()
        update = self._step_of(optimizer)
        unseen = [m for m, _ in update.models if m.backend.has_unmeasured_gradients(optimizer)]
        if unseen:
            self._backwards.measure(unseen, None)
            self._recorder.end_backward(unseen, keeps_graph=False)
        self._untouched = []
        if self._recorder.trail.stretch.name == AFTER_BACKWARD:
            self._check_gradients([model for model, _ in update.models if model not in unseen])
        self._tell(Detector.before_update, update)
        own = is_the_scripts_own(optimizer)
        self._policy.before_update(update, can_be_wrong=own)
        for model, _ in update.models:
            if model.backend.reduces_later:
                self._check_reduced_by_hand(model, own)
        if own:
            self._hear_update()
        elif has_hooks_after_step(optimizer):
            put_first_after_step(optimizer, BEFORE_LATER_HOOKS)

    def before_later_hooks(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._follows():
            self._hear_update()

    def _hear_update(self) -> None:
        self._recorder.begin_stretch(OPTIMIZER, self._models)
        self._listening.refresh()

    def _check_gradients(self, models: list[AuditedModel]) -> None:
        for model in models:
            if model.measured_healthy and not model.backend.reduces_later:
                if self._recorder.trail.stretch.may_have_written(model.network.gradients):
                    self._look_at_gradients(model)
                else:
                    self._untouched.append(model)

    def _check_reduced_by_hand(self, model: AuditedModel, own: bool) -> None:
        """An optimizer of the script's own may do the reducing, so its update is judged instead."""
        left_to_scaler = model.progress.loss_scale >= 1
        if not left_to_scaler and (not own or self._policy.must_see_gradients()):
            self._look_at_gradients(model)

    def _look_at_gradients(self, model: AuditedModel) -> None:
        if names := model.spoilt_gradients():
            diagnose = functools.partial(self._tell, Detector.gradients_spoilt, model, names)
            self._policy.gradients_spoilt(model, diagnose)

    def _check_weights(self, update: OptimizerStep) -> None:
        """Now, while the gradients that the optimizer has used are still there."""
        for model, _ in update.models:
            unjudged = model.measured_healthy or model.backend.reduces_later
            if unjudged and (names := model.spoilt_weights()):
                diagnose = functools.partial(self._tell, Detector.weights_spoilt, model, names)
                self._policy.weights_spoilt(model, diagnose)

    def after_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._follows():
            self._updated(self._step_of(optimizer))

    def wrapper_update(self, wrapper: Any, optimizer: Any) -> Finish | None:
        """The optimizer has the wrapper's copies of the weights, so its own events say nothing."""
        if (model := self._models.wrapped_in(wrapper)) is None:
            return None
        update = OptimizerStep(optimizer, [(model, model.all_parameters)])

        def finish(_result: Any, error: BaseException | None) -> None:
            self._inside_wrapper = False
            if error is None:
                self._updated(update)

        try:
            self._backwards.measure([model], guard(model.backend.own_loss_scale))
        finally:
            self._recorder.end_backward([model], keeps_graph=False)
        self._policy.drop_if_spiked(model)
        self._inside_wrapper = True
        return self._listening.until_return(quiet=True, then=finish)

    def _updated(self, update: OptimizerStep) -> None:
        heard = self._recorder.trail.stretch.name == OPTIMIZER
        resume = self._listening.until_return(quiet=True)
        try:
            self._updates += 1
            optimizer, stack = update.optimizer, sites.current_stack()
            untouched, self._untouched = self._untouched, []
            if self._records:
                self._recorder.note_update(optimizer, stack)
            for model, parameters in update.models:
                applied = self._policy.after_update(model)
                model.backend.note_update(optimizer)
                model.updates.note(optimizer, stack, model.step - 1, applied=applied)
                modest = model.measured_modest and model in untouched
                model.finiteness.after_update(parameters, optimizer, modest_gradient=modest)
                model.update_progress(with_global_step=True)
            if heard and is_the_scripts_own(optimizer):
                self._check_weights(update)
            self._policy.update_ended(update)
            self._tell(Detector.after_update, update)
            self._next_step()
        finally:
            self._listening.leave_update()
            resume(None, None)

    def _follows(self) -> bool:
        listening = self._listening
        inside = listening.in_backward or self._inside_wrapper
        return not inside and listening.hears() and not in_graph_capture()

    def _step_of(self, optimizer: Optimizer) -> OptimizerStep:
        self._discovery.note_optimizer(optimizer)
        return OptimizerStep(optimizer, self._models.stepped_by(optimizer))
