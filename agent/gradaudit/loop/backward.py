"""Backward, and the measurement of each model that it reaches."""

import functools
from typing import Any

from torch import Tensor

from gradaudit.detectors.base.deep import DeepDetector
from gradaudit.detectors.base.detector import Backward, Detector
from gradaudit.guard import absorb, guard
from gradaudit.hooks.captures import in_graph_capture
from gradaudit.hooks.events import Reaction
from gradaudit.hooks.route import HIDDEN, IN_BACKWARD, IN_CALL, IN_OPERATION, ROUTE
from gradaudit.loop.parts import Handlers, Parts
from gradaudit.model.audited import AuditedModel
from gradaudit.record.phases import AFTER_BACKWARD
from gradaudit.tensors import nested
from gradaudit.torch_internals.engine import running_backward
from gradaudit.torch_internals.modes import in_transform
from gradaudit.torch_internals.tensors import scale_of

_FEW_MODELS = 8
_MAX_ACCUMULATED_LOSSES = 64


class Backwards(Handlers):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        # The latest scaler that has scaled a loss, and its scale then.
        self.scaler: Any = None
        self.loss_scale: Tensor | None = None
        # Losses that a scaler has scaled and whose backward is still to come.
        self.scaled_losses = 0

    def scale_loss(self, args: Any, kwargs: Any) -> Reaction:
        scaler, loss = args[0], args[1] if len(args) > 1 else kwargs["outputs"]
        if not scaler.is_enabled() or not ROUTE.is_current():
            return None
        deep = self._deep.whole_call(None, (loss,), {}) if ROUTE.auditing else None
        in_step = ROUTE.wants_step and not (ROUTE.inside & IN_CALL or ROUTE.updating)
        ROUTE.enter(ROUTE.inside | HIDDEN)

        def finish(scaled: Any, error: BaseException | None) -> None:
            self.scaler, self.loss_scale = scaler, scale_of(scaler)
            self.scaled_losses += len(nested.find(scaled))
            if error is None and in_step:
                self._recorder.note_scaled(loss, scaled)
            if deep is not None:
                deep(scaled, error)

        return finish

    def backward(self, args: Any, kwargs: Any) -> Reaction:
        if ROUTE.inside & (IN_BACKWARD | IN_OPERATION) or running_backward() != -1:
            if self._deep.audit is not None and running_backward() != -1:
                roots = nested.find(args[0] if args else kwargs.get("tensors"))
                self._detectors.tell(DeepDetector.nested_backward, roots)
            return None
        if in_transform():
            return None
        if in_graph_capture():
            return ROUTE.receiver.captured_backward(args, kwargs)
        discovery, unreduced = self._discovery, self._log.unreduced
        if ROUTE.finding_models and not self._thread.claim(insist=False):
            return None
        if self._verdicts.pending is not None:
            self._verdicts.settle()
        if discovery.stale:
            discovery.refresh()
        roots = args[0] if args else kwargs.get("tensors")
        roots = [roots] if isinstance(roots, Tensor) else nested.in_operation(roots)
        keeps_graph = any(args[2:4]) or any(map(kwargs.get, ("retain_graph", "create_graph")))
        # A sweep may keep all of its models alive, and must not pay for each in every step.
        models = self._models.all
        candidates = list(unreduced if unreduced and len(models) > _FEW_MODELS else models)
        entry = None
        try:
            for model in candidates:
                model.backend.before_backward()
            if self._records and (unreduced or (self._models.unwrapped and ROUTE.wants_step)):
                entry = self._recorder.note_backward(args, kwargs)
        except Exception as error:  # Peers may wait for this rank's measurement all the same.
            absorb(error)
        backward = tuple.__new__(Backward, (roots, keeps_graph, entry))
        self._detectors.tell_about(candidates, Detector.before_backward, backward)
        ROUTE.enter(ROUTE.inside | IN_BACKWARD | HIDDEN)
        return functools.partial(self._after, backward, candidates)

    def _after(
        self,
        backward: Backward,
        candidates: list[AuditedModel],
        _result: Any,
        error: BaseException | None,
    ) -> None:
        reached = []
        for model in candidates:
            if model.backend.has_gradients_to_measure():
                reached.append(model)
        if self._discovery.is_searching or not reached:
            reached += guard(self._discovery.after_backward, backward.roots, bool(reached)) or []
        try:
            if error is None:
                self._measure(backward, candidates, reached)
            else:
                for model in self._models:
                    self._context.link.note_error(model.progress, error)
                    model.backend.backward_failed()
                self._detectors.tell(Detector.backward_failed, backward.roots, error)
                self._make_room(error)
        finally:
            self.end(reached, backward.keeps_graph and self._records)
            if self._deep.audit is not None:
                self._deep.after_backward(reached, backward.keeps_graph)
            if self._discovery.early_backwards or self._log.slots.began_late:
                self._discovery.between_backwards()

    def _measure(
        self, backward: Backward, candidates: list[AuditedModel], reached: list[AuditedModel]
    ) -> None:
        scale, loss = None, backward.entry.loss if backward.entry else None
        if self.scaled_losses:
            scale, self.scaled_losses = self.loss_scale, self.scaled_losses - 1
        if len(reached) > 1:
            reached.sort(key=lambda each: each.backend.sort_key())
        if reached:
            # The script will use a graph that it keeps, and a deep audit waits anyway.
            may_be_late = not (backward.keeps_graph or self._deep.audit or self._recorder.open)
            self._verdicts.measure(reached, scale, loss, backward.roots, may_be_late=may_be_late)
        for model in candidates if len(reached) < len(candidates) else ():
            if model.backend.syncing and model.backend.needs_every_gradient:
                self._detectors.tell(Detector.reduction_unfinished, model, backward.roots)
            elif model.backend.accumulating and loss is not None and model in self._log.unreduced:
                model.accumulated_losses = [*model.accumulated_losses, loss][
                    -_MAX_ACCUMULATED_LOSSES:
                ]
        if self._detectors.busy:
            self._detectors.tell(Detector.backward_ended, backward)

    def end(self, reduced: list[AuditedModel], keeps_graph: bool = False) -> None:
        self._recorder.end_backward(reduced, keeps_graph)
        if self._records:
            self._log.begin_phase(AFTER_BACKWARD, reduced)
        if self._verdicts.pending is not None and not ROUTE.wants_context:
            self._verdicts.start_measuring()

    def step_ended(self, wrapper: Any) -> None:
        if (model := self._models.wrapped_in(wrapper)) is not None:
            try:
                self._verdicts.measure([model], self.loss_scale)
            finally:
                self.end([model])

    def joined_round(self, args: Any, kwargs: Any) -> Reaction:
        if (model := self._models.wrapped_in(args[0])) is None:
            return None
        self._verdicts.settle()
        return lambda _result, _error: model.note_joined_round()

    def group_destroyed(self, args: Any, kwargs: Any) -> None:
        self._verdicts.settle_in_time()
