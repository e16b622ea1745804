"""Backward, and the measurement of each model that it reaches."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradaudit import torch_internals
from gradaudit.detectors.base.detector import Backward, Detector
from gradaudit.guard import guard
from gradaudit.hooks.events import Reaction, Receiver
from gradaudit.loop.parts import Parts
from gradaudit.model.audited import AuditedModel
from gradaudit.record.trail import AFTER_BACKWARD
from gradaudit.tensors import nested
from gradaudit.torch_internals.engine import in_backward
from gradaudit.torch_internals.modes import in_graph_capture, in_transform
from gradaudit.torch_internals.tensors import scale_of

_FEW_MODELS = 8


class Backwards(Receiver):
    def __init__(self, parts: Parts) -> None:
        self._context, detectors, self._policy, self._deep, self._listening, self._discovery = parts
        self._tell = detectors.tell
        self._models = self._context.models
        self._recorder = self._context.recorder
        self._records = torch_internals.has(torch_internals.REPLAY)
        self._loss_scale: Tensor | None = None
        # Losses that a scaler has scaled and whose backward is still to come.
        self._scaled_losses = 0

    def scale_loss(self, args: Any, kwargs: Any) -> Reaction:
        scaler, loss = args[0], args[1] if len(args) > 1 else kwargs["outputs"]
        if not scaler.is_enabled() or not self._listening.hears():
            return None
        deep = self._deep.unheard_call(None, (loss,), {})

        def finish(scaled: Any, error: BaseException | None) -> None:
            self._loss_scale = scale_of(scaler)
            self._scaled_losses += len(nested.find(scaled))
            if error is None and self._listening.taping():
                self._recorder.note_scaled(loss, scaled)
            if deep is not None:
                deep(scaled, error)

        return self._listening.until_return(quiet=True, then=finish)

    def forget_scaled_losses(self) -> None:
        self._scaled_losses = 0

    def backward(self, args: Any, kwargs: Any) -> Reaction:
        listening = self._listening
        if listening.in_backward or listening.in_operation() or in_backward():
            return None
        if in_graph_capture() or in_transform():
            return None
        if self._discovery.active and not self._discovery.claim_thread():
            return None
        self._discovery.refresh()
        roots = nested.in_operation(args[0] if args else kwargs.get("tensors"))
        options = dict(zip(("retain_graph", "create_graph"), args[2:], strict=False)) | kwargs
        keeps_graph = bool(options.get("retain_graph") or options.get("create_graph"))
        candidates = self._candidates()
        for model in candidates:
            guard(model.backend.before_backward)
        begun = self._recorder.unreduced or (self._models.unwrapped and self._recorder.listening)
        recorded = self._records and begun
        entry = guard(self._recorder.note_backward, args, kwargs) if recorded else None
        backward = Backward(roots, keeps_graph, entry)
        self._tell(Detector.before_backward, backward)
        return listening.during_backward(lambda _, error: self._after(backward, candidates, error))

    def _candidates(self) -> list[AuditedModel]:
        """A sweep may keep all of its models alive, and must not pay for each in every step."""
        begun = self._recorder.unreduced
        return list(begun if begun and len(self._models.unwrapped) > _FEW_MODELS else self._models)

    def _after(
        self, backward: Backward, candidates: list[AuditedModel], error: BaseException | None
    ) -> None:
        reached = [model for model in candidates if model.backend.has_gradients_to_measure()]
        reached += guard(self._discovery.after_backward, backward.roots, bool(reached)) or []
        try:
            if error is None:
                scale = self._loss_scale if self._scaled_losses else None
                self._scaled_losses = max(0, self._scaled_losses - 1)
                if len(reached) > 1:
                    reached.sort(key=lambda each: each.backend.urgency())
                self.measure(reached, scale, backward.entry.loss if backward.entry else None)
                self._tell(Detector.backward_ended, backward)
            else:
                for model in self._models:
                    self._context.link.note_error(model.progress, error)
                    model.backend.backward_failed()
                self._tell(Detector.backward_failed, backward.roots, error)
        finally:
            self._recorder.end_backward(reached, backward.keeps_graph and self._records)
            self._deep.after_backward(reached, backward.keeps_graph)
            self._recorder.begin_stretch(AFTER_BACKWARD, self._models)
            self._discovery.between_backwards(backward.keeps_graph)

    def measure(
        self, models: Sequence[AuditedModel], loss_scale: Tensor | None, loss: Tensor | None = None
    ) -> None:
        """Each model's round ends before the policy can stop the job or drop a gradient."""
        judged = []
        for model in models:
            step = None
            try:
                guard(self._context.link.follow, model.progress, model.backend.device)
                if step := guard(model.measure, loss_scale, loss):
                    judged.append((step, self._tell(Detector.after_backward, step)))
            finally:
                guard(model.finish_round, step)
        for step, fault in judged:
            guard(self._policy.after_backward, step, fault)

    def step_ended(self, wrapper: Any) -> None:
        if (model := self._models.wrapped_in(wrapper)) is None:
            return
        resume = self._listening.until_return(quiet=True)
        try:
            self.measure([model], self._loss_scale)
            self._tell(Detector.schedule_ended)
        finally:
            self._recorder.end_backward([model], keeps_graph=False)
            self._recorder.begin_stretch(AFTER_BACKWARD, self._models)
            resume(None, None)

    def joined_round(self, args: Any, kwargs: Any) -> Reaction:
        model = self._models.wrapped_in(args[0])
        return (lambda _result, _error: model.note_joined_round()) if model else None
