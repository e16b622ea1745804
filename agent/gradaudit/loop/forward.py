"""The call of a model: through its wrapper, or with no wrapper through any of its modules."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from gradaudit.detectors.base.detector import Detector
from gradaudit.guard import guard
from gradaudit.hooks.captures import in_graph_capture
from gradaudit.hooks.events import Finish, Reaction
from gradaudit.hooks.patching import hide
from gradaudit.hooks.route import HIDDEN, IN_BACKWARD, IN_CALL, IN_OPERATION, ROUTE
from gradaudit.loop.parts import Handlers
from gradaudit.model.audited import AuditedModel
from gradaudit.model.user_steps import USER_STEPS
from gradaudit.record.entries import MODEL, Entry
from gradaudit.record.phases import LOSS
from gradaudit.torch_internals.compiler import compiled_inside
from gradaudit.torch_internals.modes import in_transform


class Forwards(Handlers):
    def model_call(self, args: Any, kwargs: Any) -> Reaction:
        model = self._models.wrapped_in(args[0])
        if model is None or ROUTE.inside & (IN_BACKWARD | IN_OPERATION):
            return None
        if in_transform() or in_graph_capture():
            return hide()
        if not self._thread.claim(insist=True):
            return None
        if self._discovery.stale:
            self._discovery.refresh()
        if model.backend.may_be_bypassed and torch.is_grad_enabled():
            self._models.note_wrapper_used(model)
            self._discovery.models_changed()
        if self._followers[Detector.wrapper_called]:
            self._detectors.tell_about((model,), Detector.wrapper_called, model, args[1:], kwargs)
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
        compiled: bool = False,
    ) -> Finish:
        """`target` is about to run these modules of these models."""
        recorder, training = self._recorder, torch.is_grad_enabled()
        self._begin(models, training)
        entry = in_context = None
        if self._records and (training or (ROUTE.wants_step and not recorder.early)):
            if recorder.open is None:
                recorder.before_model_call(models)
                entry = recorder.begin_call(kind, target, args, kwargs)
            guard(recorder.note_models, models, modules)
        elif not training and ROUTE.wants_context and not ROUTE.inside & ~HIDDEN:
            in_context = recorder.context_call(kind, target, args, kwargs)
        hidden = self._deep.model_call(models, training, compiled) or not (
            training or ROUTE.auditing
        )
        ROUTE.enter(ROUTE.inside | IN_CALL | HIDDEN * hidden)
        return functools.partial(self._after, models, training, entry, in_context)

    def parameters_used(self, models: Sequence[AuditedModel]) -> None:
        """The script computes with their parameters itself, so its next operation is a forward."""
        self._begin(models, training=True)
        self._recorder.before_model_call(models)
        self._recorder.note_parameters_used(models)
        self._deep.model_call(models, training=True, compiled=False)
        self._after(models, True, None, None, None, None)

    def _begin(self, models: Sequence[AuditedModel], training: bool) -> None:
        log, ROUTE.updating = self._log, False  # Nothing reports a `step` that has raised.
        if self._verdicts.pending is not None:
            self._verdicts.before_forward()
        for model in models:
            model.backend.note_forward()
            model.called_at = log.next_number
        if not training:
            return
        self._recorder.forwards += 1
        if self._records and log.phase.name != LOSS:
            log.begin_phase(LOSS, models)
        for model in models:
            told = model.counter.told is not None or USER_STEPS.said is not None
            if told or model.progress.step != model.backend.step or not model.updates.count:
                model.update_progress()
            if self._followers[Detector.before_forward]:
                self._detectors.tell_about((model,), Detector.before_forward, model)
            if self._policy.engaged:
                self._policy.before_forward(model)

    def _after(
        self,
        models: Sequence[AuditedModel],
        training: bool,
        entry: Entry | None,
        in_context: Finish | None,
        result: Any,
        error: BaseException | None,
    ) -> None:
        if entry is not None:
            self._recorder.end_call(entry, result)
        elif in_context is not None:
            in_context(result, error)
        if self._deep.audit is not None:
            self._deep.model_returned()
        if error is not None:
            ROUTE.wants_step = False
            self._verdicts.settle_in_time()
            self._detectors.tell(Detector.forward_failed, models[0], error)
            self._make_room(error)
            return
        for model in models:
            if model.backend.wrapper_name and model.round == model.first_round:
                self._context.link.follow(model.progress, model.backend.device)
            if training and self._followers[Detector.after_forward]:
                self._detectors.tell_about((model,), Detector.after_forward, model)

    def wrapper_collectives(self, args: Any, kwargs: Any) -> Reaction:
        if (model := self._models.wrapped_in(args[0])) is None:
            return None
        model.backend.peers.begin_waiting()
        hide()
        return functools.partial(self._after_collectives, model)

    def _after_collectives(self, model: AuditedModel, _: Any, error: BaseException | None) -> None:
        if error is not None:
            self._context.link.note_error(model.progress, error)
        model.backend.peers.waiting_since = None

    def buffer_sync(self, args: Any, kwargs: Any) -> Reaction:
        if (model := self._models.wrapped_in(args[0])) is None:
            return None
        deep = self._deep.buffer_sync(model)
        model.backend.peers.begin_waiting()

        def finish(_result: Any, error: BaseException | None) -> None:
            self._after_collectives(model, None, error)
            self._recorder.note_buffer_sync(model)
            if deep is not None and error is None:
                deep()

        return finish

    def sampler_started(self, args: Any, kwargs: Any) -> Reaction:
        return self._detectors.tell(Detector.sampler_started, args[0])

    def module_compiled(self, compiled: Any) -> None:
        inner = compiled_inside(compiled) if isinstance(compiled, nn.Module) else None
        if model := self._models.wrapped_in(inner):
            model.backend.note_compiled(compiled)
