"""The agent of one process. It hears the training loop, and tells each of its parts in turn."""

import dataclasses
import functools
import sys
import threading
import weakref
from collections.abc import Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradaudit import nested, sites
from gradaudit.detecting.context import Context
from gradaudit.detectors.gradient_spike import report_spike
from gradaudit.detectors.missing_gradient.unfinished import UnfinishedReductions
from gradaudit.detectors.nonfinite.faults import NonFinite
from gradaudit.detectors.nonfinite.lost_loss import LostLoss
from gradaudit.detectors.skipped_backward import SkippedBackwards
from gradaudit.detectors.version_conflict.search import Conflicts
from gradaudit.guard import ERRORS, guard
from gradaudit.host.events import Reaction
from gradaudit.host.identity import RunIdentity
from gradaudit.launch import Attached, Launch
from gradaudit.loop.calls import Hearing
from gradaudit.loop.deep_audits import DeepAudits
from gradaudit.options import Options
from gradaudit.report.reporter import Reporter
from gradaudit.torch_internals.engine import in_backward
from gradaudit.torch_internals.modes import in_graph_capture, in_transform, no_function_modes
from gradaudit.torch_internals.tensors import scale_of
from gradaudit.watch.model import AuditedModel
from gradaudit.watch.recorder import Recorder
from gradaudit.watch.tape import MODEL
from gradaudit.watch.updates import Updates, parameters_of
from gradaudit.watch.user_steps import USER_STEPS
from gradaudit_protos.connect import Credentials


class Agent(Hearing):
    def __init__(
        self,
        options: Options,
        identity: RunIdentity,
        device: torch.device,
        optimizers: "weakref.WeakSet[Optimizer]",
    ) -> None:
        launch = Launch.from_env()
        rank = identity.describe_rank(device, embedded=not options.auditor)
        self._reporter = Reporter(rank, options, Credentials.from_env(), launch)
        context = Context(options, self._reporter, Recorder(device), {}, optimizers, launch)
        self._nonfinite = NonFinite(context)
        super().__init__(context, DeepAudits(context), LostLoss(context, self._nonfinite))
        self._in_backward = False
        self._conflicts = Conflicts(self._context)
        self._unfinished = UnfinishedReductions(self._context, self._deep)
        self._skipped = SkippedBackwards()
        self._updates = Updates()
        self._loss_scale: Tensor | None = None
        # Losses that a scaler has scaled and whose backward is still to come.
        self._scaled_losses = 0
        ERRORS.on_first = self._announce
        self._announce()

    def add(self, wrapper: nn.Module, model: AuditedModel) -> None:
        self._remove_dropped_models()
        self.models[id(wrapper)] = model
        self._updates.models_changed()
        self._reporter.follow(model.pulse)

    def remove(self, model: AuditedModel) -> None:
        self._nonfinite.last_look(model)
        model.send_parameter_digests()
        model.close()
        model.pulse.removed = True
        for key in [key for key, each in self.models.items() if each is model]:
            del self.models[key]
        self._recorder.forget(model)
        self._updates.models_changed(model)
        self._deep.end()
        self._recorder.listening = False
        self._listen()

    def adopt_policy(self, options: Options, named: Set[str]) -> Options:
        """Take those of the named options that can change once a run has begun."""
        fixed = {"auditor", "name", "run_id", "dir", "stall_seconds"}
        changes = {name: getattr(options, name) for name in named - fixed}
        self._context.options = dataclasses.replace(self._context.options, **changes)
        return self._context.options

    def close(self) -> None:
        self._recorder.listening = False
        guard(self._deep.end)
        if self._hears():
            self.listener.switch(False)
        guard(self._lost_loss.before_exit)
        for model in list(self.models.values()):
            if getattr(sys, "last_value", None) is not None:
                model.pulse.skipped_backward_step = None  # The traceback tells that story.
            guard(self.remove, model)
        self._reporter.close()
        if ERRORS.count:
            guard(self._announce)

    def _announce(self) -> None:
        rank, launch = self._reporter.rank, self._context.launch
        if launch is not None and launch.folder.exists():
            names = (field.name for field in dataclasses.fields(Attached))
            facts = {name: getattr(rank, name) for name in names if name != "agent_errors"}
            launch.announce(Attached(**facts, agent_errors=ERRORS.count))

    def _remove_dropped_models(self) -> None:
        for model in [each for each in self.models.values() if each.wrapper() is None]:
            self.remove(model)

    # Forward

    def model_call(self, args: Any, kwargs: Any) -> Reaction:
        model = self.model_of(args[0])
        if model is None or self._in_backward or self.listener.handling:
            return None
        if in_transform() or in_graph_capture():
            return self.unheard_call(args, kwargs)
        recorder = self._recorder
        if threading.get_ident() != self._thread and recorder.open is None:
            self._thread = self._reporter.training_thread = threading.get_ident()
            self.listener.on = False
        self.listener.switch(False)
        self._updating = False
        model.note_forward()
        self._updates.note_forward(model)
        training = torch.is_grad_enabled()
        if training:
            self._before_training_forward(model)
        entry = None
        if self._records and (training or (recorder.listening and not recorder.early)):
            if recorder.open is None:
                recorder.before_model_call(model)
                entry = recorder.begin_call(MODEL, model, args[1:], kwargs)
            recorder.note_model(model)
        compiled = self._deep.model_call(model, training)
        then = functools.partial(self._after_forward, model, training)
        return self._span(
            quiet=compiled or not (training or self._deep.running), entry=entry, then=then
        )

    def _before_training_forward(self, model: AuditedModel) -> None:
        if len(self.models) > 1:
            self._remove_dropped_models()
        if model.began_nonfinite is None:
            model.note_first_forward()
        model.pulse.global_step = USER_STEPS.now(model.pulse.model.key, model.updates)
        self._lost_loss.note_forward()
        self._unfinished.confirm(model)
        if self._context.options.on_nonfinite != "report" and model.before_update is None:
            model.before_update = model.buffers.copy(everything=True)

    def _after_forward(
        self, model: AuditedModel, training: bool, result: Any, error: BaseException | None
    ) -> None:
        self._deep.model_returned()
        if error is not None:
            self._recorder.listening = False
            self._lost_loss.forward_raised(model, error)
            self._conflicts.backward_raised(error, [])
        elif training:
            self._skipped.note_forward(model)

    def collectives_before_forward(self, model: AuditedModel) -> Reaction:
        model.pulse.begin_waiting()

        def finish(_result: Any, error: BaseException | None) -> None:
            self._stop_waiting(model, error)

        return self._span(quiet=True, then=finish) if self.listener.on else finish

    def buffer_sync(self, model: AuditedModel) -> Reaction:
        deep = self._deep.buffer_sync(model)

        def finish(_result: Any, error: BaseException | None) -> None:
            self._recorder.note_buffer_sync(model)
            if deep is not None and error is None:
                deep()

        return finish

    # Backward

    def scale_loss(self, args: Any, kwargs: Any) -> Reaction:
        scaler, loss = args[0], args[1] if len(args) > 1 else kwargs["outputs"]
        if not scaler.is_enabled() or not self._hears():
            return None

        def finish(scaled: Any, error: BaseException | None) -> None:
            self._loss_scale = scale_of(scaler)
            self._scaled_losses += len(nested.find(scaled))
            if error is None and self._taping():
                self._recorder.note_scaled(loss, scaled)
            if deep is not None:
                deep(scaled, error)

        with no_function_modes():
            deep = self._deep.opaque_call(None, (loss,), {})
        return self._span(quiet=True, then=finish)

    def grad(self, args: Any, kwargs: Any) -> Reaction:
        if self._in_backward or not self._hears():
            return None
        inner = self._opaque(torch.autograd.grad, args, kwargs, quiet=True)

        def finish(result: Any, error: BaseException | None) -> None:
            if error is not None:
                outputs = args[0] if args else kwargs.get("outputs")
                guard(self._conflicts.backward_raised, error, nested.find(outputs))
            if callable(inner):
                inner(result, error)

        return finish

    def backward(self, args: Any, kwargs: Any) -> Reaction:
        if self._in_backward or self.listener.handling or in_backward():
            return None
        if in_graph_capture():
            return None
        self.listener.switch(False)
        roots = nested.find(args[0] if args else kwargs.get("tensors"))
        options = dict(zip(("retain_graph", "create_graph"), args[2:], strict=False)) | kwargs
        keeps_graph = bool(options.get("retain_graph") or options.get("create_graph"))
        for model in self.models.values():
            model.before_backward()
        recorded = self._records and self._recorder.unreduced
        entry = guard(self._recorder.note_backward, args, kwargs) if recorded else None
        guard(self._deep.before_backward, roots, keeps_graph)
        guard(self._lost_loss.backward_began, entry)
        self._skipped.note_backward()
        self._updates.note_backward()
        self._in_backward = True

        def finish(_result: Any, error: BaseException | None) -> None:
            self._in_backward = False
            reduced = [model for model in self.models.values() if model.reduced()]
            try:
                if error is None:
                    self._after_backward(reduced, roots)
                else:
                    self._after_failed_backward(error, roots)
            finally:
                self._recorder.end_backward(reduced, keeps_graph and self._records)
                self._deep.after_backward(reduced, keeps_graph)
                if any(model.accumulating for model in self._recorder.unreduced):
                    self._recorder.listen_early()

        return self._span(quiet=True, then=finish)

    def _after_backward(self, reduced: list[AuditedModel], roots: list[Tensor]) -> None:
        scale = self._loss_scale if self._scaled_losses else None
        self._scaled_losses = max(0, self._scaled_losses - 1)
        for model in reduced:
            self._unfinished.withdraw(model)
            self._finish_step(model, scale)
        for model in self.models.values():
            if model.syncing:
                self._unfinished.check(model, roots)

    def _finish_step(self, model: AuditedModel, scale: Tensor | None) -> None:
        reading = model.take_reading(scale)
        try:
            if self._nonfinite.check(model, reading):
                report_spike(self._context, model, reading)
            else:
                self._lost_loss.note_faulty_gradient()
        finally:
            model.syncing = False
            model.finish_step(reading)

    def _after_failed_backward(self, error: BaseException, roots: list[Tensor]) -> None:
        for model in self.models.values():
            self._stop_waiting(model, error)
            model.parts.clear()
        self._conflicts.backward_raised(error, roots)
        if not any(root.requires_grad for root in roots):
            self._deep.report_cuts(None)
            self._reporter.wait_until_spooled()

    def _stop_waiting(self, model: AuditedModel, error: BaseException | None) -> None:
        lost = isinstance(error, RuntimeError) and any(
            word in str(error).lower() for word in ("gloo", "nccl", "timed out", "connection")
        )
        if lost and model.pulse.waiting_since is not None:
            self._reporter.stalls.collective_failed(model.pulse)
        model.pulse.end_waiting()

    # The update

    def zero_grad(self, args: Any, kwargs: Any) -> Reaction:
        owner = args[0]
        if isinstance(owner, Optimizer):
            self._context.optimizers.add(owner)
            zeroed = [each for each, _ in self._updates.touched_by(owner, self.models.values())]
        else:
            zeroed = [m for m in self.models.values() if owner is m.root or owner is m.wrapper()]
        for model in zeroed:
            self._recorder.discard_accumulated(model)
            if model.dropping:
                model.dropping, model.before_update = False, None
        return self.unheard_call(args, kwargs)

    def scaler_step(self, args: Any, kwargs: Any) -> Reaction:
        """The optimizer's hooks do not run when the scaler skips it."""
        optimizer = args[1] if len(args) > 1 else kwargs["optimizer"]

        def finish(_result: Any, _error: BaseException | None) -> None:
            self._scaled_losses = 0
            self._deep.report_cuts(optimizer)
            for model, _ in self._updates.touched_by(optimizer, self.models.values()):
                model.dropping, model.before_update = False, None

        return self._span(quiet=True, then=finish) if self._hears() else None

    def before_update(self, optimizer: Optimizer) -> None:
        if self._in_backward or not self._hears() or in_graph_capture():
            return
        self._updating = True
        self._listen()
        self._context.optimizers.add(optimizer)
        self._deep.before_update(optimizer)
        touched = self._updates.touched_by(optimizer, self.models.values())
        if any(model.dropping for model, _ in touched):
            for parameter in parameters_of(optimizer):
                parameter.grad = None
        for model, _ in touched:
            self._unfinished.confirm(model)
            model.pulse.bypassed = self._updates.bypasses_wrapper(model)
            if model.pulse.bypassed and model.scan_gradients():
                self._finish_step(model, None)
            elif model.accumulating and model in self._recorder.unreduced:
                model.compare_weights = False  # Local SGD: the replicas part on purpose.

    def after_update(self, optimizer: Optimizer) -> None:
        if self._in_backward or not self._hears() or in_graph_capture():
            return
        self.listener.switch(False)
        try:
            stack = sites.current_stack()
            if self._records:
                self._recorder.note_update(optimizer, stack)
            self._deep.after_update(optimizer)
            for model, parameters in self._updates.touched_by(optimizer, self.models.values()):
                model.note_update(optimizer, stack)
                model.finiteness.scan(parameters, id(optimizer))
                self._nonfinite.after_update(model)
            self._recorder.listen_early()
        finally:
            self._updating = False
            self._listen()
