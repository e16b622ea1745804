"""The call of a model: through its wrapper, or with no wrapper through any of its modules."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from gradaudit import torch_internals
from gradaudit.detectors.base.detector import Detector
from gradaudit.guard import guard
from gradaudit.hooks.events import Finish, Reaction, Receiver
from gradaudit.loop.parts import Parts
from gradaudit.model.audited import AuditedModel
from gradaudit.record.tape import MODEL
from gradaudit.record.trail import LOSS
from gradaudit.torch_internals.compiler import compiled_inside
from gradaudit.torch_internals.modes import in_graph_capture, in_transform


class Forwards(Receiver):
    def __init__(self, parts: Parts) -> None:
        self._context, detectors, self._policy, self._deep, self._listening, self._discovery = parts
        self._tell = detectors.tell
        self._models = self._context.models
        self._recorder = self._context.recorder
        self._records = torch_internals.has(torch_internals.REPLAY)

    def model_call(self, args: Any, kwargs: Any) -> Reaction:
        model = self._models.wrapped_in(args[0])
        if model is None or self._listening.in_backward or self._listening.in_operation():
            return None
        if in_transform() or in_graph_capture():
            return self._listening.unheard()
        if not self._listening.claim_thread(insist=True):
            return None
        if len(self._models) > 1:
            self._discovery.remove_dropped()
        if model.backend.may_be_bypassed and torch.is_grad_enabled():
            self._models.note_wrapper_used(model)
            self._discovery.models_changed()
        self._tell(Detector.wrapper_called, model, args[1:], kwargs)
        if model.backend.wrapper_runs_the_loop:
            return None
        return self.call([model], model.network.roots, MODEL, model.backend, args[1:], kwargs)

    def call(
        self,
        models: Sequence[AuditedModel],
        modules: Sequence[nn.Module],
        kind: str,
        target: Any,
        args: Any,
        kwargs: Any,
        *,
        compiled: bool = False,
    ) -> Finish:
        """`target` is about to run these modules of these models."""
        recorder, training = self._recorder, torch.is_grad_enabled()
        self._begin(models, training)
        entry = None
        if self._records and (training or (recorder.listening and not recorder.early)):
            if recorder.open is None:
                recorder.before_model_call(models)
                entry = recorder.begin_call(kind, target, args, kwargs)
            guard(recorder.note_models, models, modules)
        else:
            recorder.note_unrecorded(models)
        unheard = guard(self._deep.model_call, models, training, compiled)
        quiet = bool(unheard) or not (training or self._deep.running)
        then: Finish = functools.partial(self._after, models, training)
        if entry is None and not training and self._listening.trailing():
            then = self._listening.trailed(kind, target, args, kwargs, then)
        return self._listening.until_return(quiet=quiet, entry=entry, then=then)

    def parameters_used(self, models: Sequence[AuditedModel]) -> None:
        """The script computes with their parameters itself, so its next operation is a forward."""
        self._begin(models, training=True)
        self._recorder.before_model_call(models)
        self._recorder.note_parameters_used(models)
        self._deep.model_call(models, training=True, compiled=False)
        self._after(models, True, None, None)

    def _begin(self, models: Sequence[AuditedModel], training: bool) -> None:
        self._listening.leave_update()
        if training and self._recorder.trail.stretch.name != LOSS:
            self._recorder.begin_stretch(LOSS, self._models)
        for model in models:
            model.backend.note_forward()
            if training:
                model.update_progress(with_global_step=True)
                self._tell(Detector.before_forward, model)
                self._policy.before_forward(model)

    def _after(
        self,
        models: Sequence[AuditedModel],
        training: bool,
        _result: Any,
        error: BaseException | None,
    ) -> None:
        self._deep.model_returned()
        if error is not None:
            self._recorder.stop_listening()
            self._tell(Detector.forward_failed, models[0], error)
            return
        for model in models:
            if model.backend.wrapper_name:
                self._context.link.follow(model.progress, model.backend.device)
            if training:
                self._tell(Detector.after_forward, model)

    def wrapper_collectives(self, args: Any, kwargs: Any) -> Reaction:
        if (model := self._models.wrapped_in(args[0])) is None:
            return None
        model.backend.peers.begin_waiting()

        def finish(_result: Any, error: BaseException | None) -> None:
            self._context.link.note_error(model.progress, error)
            model.backend.peers.end_waiting()

        if self._listening.on:
            return self._listening.until_return(quiet=True, then=finish)
        return finish

    def buffer_sync(self, args: Any, kwargs: Any) -> Reaction:
        if (model := self._models.wrapped_in(args[0])) is None:
            return None
        deep = self._deep.buffer_sync(model)

        def finish(_result: Any, error: BaseException | None) -> None:
            self._recorder.note_buffer_sync(model)
            if deep is not None and error is None:
                deep()

        return finish

    def sampler_started(self, args: Any, kwargs: Any) -> Reaction:
        return self._tell(Detector.sampler_started, args[0])

    def module_compiled(self, compiled: Any) -> None:
        inner = compiled_inside(compiled) if isinstance(compiled, nn.Module) else None
        if model := self._models.wrapped_in(inner):
            model.backend.note_compiled(compiled)
