"""The optimizer's step, and the clearing of gradients."""

import functools
from types import FunctionType, MethodType
from typing import Any

from torch.optim import Optimizer

from gradaudit import sites, torch_internals
from gradaudit.detecting.detector import Detector, OptimizerStep
from gradaudit.host.events import Reaction, Receiver
from gradaudit.host.patching import around
from gradaudit.loop.backward import Backwards
from gradaudit.loop.parts import Parts
from gradaudit.torch_internals.modes import in_graph_capture


class Updates(Receiver):
    def __init__(self, parts: Parts, backwards: Backwards) -> None:
        context, detectors, self._policy, _, self._listening, self._discovery = parts
        self._tell = detectors.tell
        self._models = context.models
        self._recorder = context.recorder
        self._backwards = backwards
        self._records = torch_internals.has(torch_internals.REPLAY)
        self._updates = 0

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

    def scaler_step(self, args: Any, kwargs: Any) -> Reaction:
        """The optimizer's hooks do not run when the scaler leaves its step out."""
        optimizer, before = args[1] if len(args) > 1 else kwargs["optimizer"], self._updates

        def finish(_result: Any, error: BaseException | None) -> None:
            self._backwards.forget_scaled_losses()
            if self._updates == before and error is None:
                self._left_out(self._step_of(getattr(optimizer, "optimizer", optimizer)))

        return self._listening.until_return(quiet=True, then=finish) if self._follows() else None

    def _left_out(self, update: OptimizerStep) -> None:
        for model, _ in update.models:
            self._policy.after_update(model)
            model.backend.note_update(update.optimizer)
            model.updates.note_left_out(model.step - 1)
            model.update_progress(with_global_step=True)
        self._tell(Detector.update_left_out, update)
        self._discovery.between_steps()

    def before_update(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if self._listening.in_backward:
            for model, parameters in self._models.stepped_by(optimizer):
                model.backend.note_update_in_backward(parameters)
        if not self._follows():
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not isinstance(closure, FunctionType | MethodType | functools.partial):
            self._gradients_ready(optimizer)
            return None
        self._listening.enter_update()
        heard = around(closure, functools.partial(self._closure_called, optimizer))
        if len(args) > 1:
            return (args[0], heard, *args[2:]), kwargs
        return args, kwargs | {"closure": heard}

    def _closure_called(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Reaction:
        """The forward and the backward lie inside `step`, as under Lightning or with L-BFGS."""
        self._listening.leave_update()
        return lambda _result, error: None if error else self._gradients_ready(optimizer)

    def _gradients_ready(self, optimizer: Optimizer) -> None:
        self._listening.enter_update()
        update = self._step_of(optimizer)
        unseen = [m for m, _ in update.models if m.backend.has_unmeasured_gradients(optimizer)]
        self._backwards.measure(unseen, None)
        self._recorder.note_measured(unseen)
        self._tell(Detector.before_update, update)
        self._policy.before_update(update)

    def after_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self._follows():
            return
        try:
            self._updates += 1
            update, stack = self._step_of(optimizer), sites.current_stack()
            if self._records:
                self._recorder.note_update(optimizer, stack)
            for model, parameters in update.models:
                applied = self._policy.after_update(model)
                model.backend.note_update(optimizer)
                model.updates.note(optimizer, stack, model.step - 1, applied=applied)
                model.finiteness.scan(parameters, id(optimizer))
                model.update_progress(with_global_step=True)
            self._tell(Detector.after_update, update)
            self._discovery.between_steps()
        finally:
            self._listening.leave_update()

    def _follows(self) -> bool:
        listening = self._listening
        return not listening.in_backward and listening.hears() and not in_graph_capture()

    def _step_of(self, optimizer: Optimizer) -> OptimizerStep:
        self._discovery.note_optimizer(optimizer)
        return OptimizerStep(optimizer, self._models.stepped_by(optimizer))
