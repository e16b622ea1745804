"""Which calls of the script are heard one by one, and which are taken whole or not at all."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit import torch_internals
from gradaudit.detectors.base.detector import Detector
from gradaudit.hooks import operations
from gradaudit.hooks.events import Finish, Reaction, Receiver
from gradaudit.loop.forward import Forwards
from gradaudit.loop.parts import Parts
from gradaudit.model.audited import AuditedModel
from gradaudit.record.recorder import has_gradients
from gradaudit.record.tape import CALL
from gradaudit.tensors import nested
from gradaudit.torch_internals.compiler import compiled_inside, is_compiled
from gradaudit.torch_internals.engine import in_backward
from gradaudit.torch_internals.modes import in_graph_capture, in_transform


class Calls(Receiver):
    def __init__(self, parts: Parts, forwards: Forwards) -> None:
        context, detectors, _, self._deep, self._listening, self._discovery = parts
        self._tell = detectors.tell
        self._models = context.models
        self._recorder = context.recorder
        self._trail = context.recorder.trail
        self._forwards = forwards
        self._records = torch_internals.has(torch_internals.REPLAY)
        self._without_models: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()

    def operation(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Reaction:
        name, listening = operations.name_of(function), self._listening
        taping, trailing = listening.taping(), listening.trailing()
        audited = self._deep.running and not listening.updating
        if not (taping or trailing or audited or listening.loading):
            listening.leave_operations()
            return None
        if name is None or not listening.on_training_thread() or in_transform():
            return None
        if name == operations.SET_GRAD:
            self._trail.note_new_gradient()
            return None
        written = operations.written(function, name, args, kwargs)
        if listening.loading:
            self._recorder.note_write(written)
        if taping and name not in operations.WITHOUT_GRADIENT:
            self._notice_parameters(args, kwargs)
            audited = self._deep.running
        deep = self._deep.operation(name, args, kwargs, written) if audited else None
        taped = trailed = None
        if taping:
            if name in operations.INSPECTIONS and args and isinstance(args[0], Tensor):
                self._tell(Detector.value_inspected, name, args[0])
            taped = self._recorder.begin_operation(function, name, args, kwargs, written)
        if trailing and not (taping and has_gradients(args)):
            trailed = self._trail.operation(function, name, args, kwargs, written)
        elif written:
            self._trail.note_write(written)

        def finish(result: Any, error: BaseException | None) -> None:
            if trailed is not None:
                trailed(result, error)
            if error is not None:
                self._tell(Detector.error_raised, error, nested.in_operation((args, kwargs)))
                return
            if deep is not None:
                deep(result)
            if taped is not None:
                taped(result)

        return finish

    def _notice_parameters(self, args: Any, kwargs: Any) -> None:
        """With no wrapper and no module around it, an operation on a parameter begins a forward."""
        self._discovery.refresh()
        begun = self._recorder.unreduced
        if torch.is_grad_enabled() and not all(each in begun for each in self._models.unwrapped):
            used = (each for each in nested.in_operation((args, kwargs)) if each.requires_grad)
            models = [each for each in self._models.unwrapped_with(used) if each not in begun]
            if models and not in_graph_capture():
                self._forwards.parameters_used(models)

    def module_call(self, args: Any, kwargs: Any) -> Reaction:
        module = args[0]
        if self._models.wrapped_in(module):
            return None
        compiled = is_compiled(module)
        if compiled and self._models.wrapped_in(compiled_inside(module)):
            return self._listening.unheard()
        compiled |= isinstance(module, torch.jit.ScriptModule)
        if self._may_begin_forward():
            self._discovery.notice_module(module)
            if models := self._models.unwrapped_in(module):
                return self._forward(models, [module], module, args[1:], kwargs, compiled)
            if not self._listening.on and not torch.is_grad_enabled():
                return self._listening.until_return(quiet=True)
        return self._whole(module, args[1:], kwargs, quiet=compiled)

    def _may_begin_forward(self) -> bool:
        """Whether the script's own loop makes this call, and a model may have no wrapper."""
        listening = self._listening
        if not self._discovery.active or not listening.outside_models() or in_backward():
            return False
        if listening.in_operation():
            return False
        if not (listening.hears() or (torch.is_grad_enabled() and self._discovery.claim_thread())):
            return False
        self._discovery.refresh()
        return True

    def _forward(
        self,
        models: list[AuditedModel],
        modules: list[nn.Module],
        target: Any,
        args: Any,
        kwargs: Any,
        compiled: bool,
    ) -> Reaction:
        if in_transform() or in_graph_capture():
            return self._listening.until_return(quiet=True)
        self._listening.claim_thread(insist=False)
        return self._forwards.call(models, modules, CALL, target, args, kwargs, compiled=compiled)

    def fast_path_call(self, args: Any, kwargs: Any) -> Reaction:
        module = args[0]
        return self._whole(module.forward, args[1:], kwargs, quiet=not module.training)

    def function_apply(self, args: Any, kwargs: Any) -> Reaction:
        listening = self._listening
        whole = listening.taping() or listening.trailing() or in_transform()
        if whole or not listening.on or not listening.hears():
            return self._whole(args[0].apply, args[1:], kwargs, quiet=False)
        then = self._deep.unheard_call(args[0], args[1:], kwargs)
        return listening.until_return(quiet=False, then=then)

    def grad(self, args: Any, kwargs: Any) -> Reaction:
        if self._listening.in_backward or not self._listening.hears():
            return None
        inner = self._whole(torch.autograd.grad, args, kwargs, quiet=True)

        def finish(result: Any, error: BaseException | None) -> None:
            if callable(inner):
                inner(result, error)
            if error is not None:
                roots = nested.find(args[0] if args else kwargs.get("outputs"))
                self._tell(Detector.backward_failed, roots, error)

        return self._listening.until_return(quiet=True, then=finish)

    def compiled_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Reaction:
        """A compiled function may hold the call of the model, the loss, or the whole step."""
        wanted = self._records and torch.is_grad_enabled() and function not in self._without_models
        if wanted and self._may_begin_forward() and self._models.unwrapped:
            return self._compiled_without_wrapper(function, args, kwargs)
        listening = self._listening
        in_a_step = self._recorder.listening or self._deep.running
        if in_a_step or not (wanted and listening.idle() and listening.hears()):
            return self._whole(function, args, kwargs, quiet=True)
        self._recorder.drop_spent()
        entry = self._recorder.begin_call(CALL, function, args, kwargs)

        def finish(_result: Any, _error: BaseException | None) -> None:
            if not entry.models:
                self._without_models.add(function)

        return self._listening.until_return(quiet=True, entry=entry, then=finish)

    def _compiled_without_wrapper(
        self, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Reaction:
        """Nothing is heard from inside, so it is taken to run every model at first."""
        models = self._models.unwrapped
        roots = [root for model in models for root in model.network.roots]
        inner = self._forward(models, roots, function, args, kwargs, compiled=True)
        entry = self._recorder.open

        def finish(result: Any, error: BaseException | None) -> None:
            if callable(inner):
                inner(result, error)
            if entry and not (error or entry.contains_backward or has_gradients(result)):
                self._without_models.add(function)

        return finish

    def _whole(self, target: Any, args: Any, kwargs: Any, *, quiet: bool) -> Reaction:
        """A call that the tape or the trail takes whole. With `quiet`, so does a deep audit."""
        listening = self._listening
        taped, trailed = listening.taping(), listening.trailing()
        if not listening.hears() or not listening.on or not (quiet or taped or trailed):
            return None
        if in_transform():
            return listening.until_return(quiet=True)
        if not taped or self._recorder.early:
            learns = has_gradients((args, kwargs)) or _has_trainable_weights(target)
            if learns and not (taped or quiet):
                return None  # It may call the model and compute the loss, which must be heard.
            taped &= learns
            quiet |= not taped and not self._deep.running
        then = self._deep.unheard_call(target, args, kwargs)
        if taped:
            entry = self._recorder.begin_call(CALL, target, args, kwargs)
            return listening.until_return(quiet=quiet, entry=entry, then=then)
        if trailed and target is not torch.autograd.grad:
            then = listening.trailed(CALL, target, args, kwargs, self._then_report_error(then))
        return listening.until_return(quiet=quiet, then=then)

    def _then_report_error(self, then: Finish | None) -> Finish:
        def finish(result: Any, error: BaseException | None) -> None:
            if then is not None:
                then(result, error)
            if error is not None:
                self._tell(Detector.error_raised, error, [])

        return finish

    def distribution_built(self, args: Any, kwargs: Any) -> Reaction:
        def finish(_result: Any, error: BaseException | None) -> None:
            if error is not None and self._listening.hears() and self._listening.outside_models():
                report = self._listening.until_return(
                    quiet=True, then=self._then_report_error(None)
                )
                report(None, error)

        return finish

    def parameter_built(self) -> None:
        if self._listening.hears():
            self._discovery.drop_untrained()

    def unheard_call(self, args: Any, kwargs: Any) -> Reaction:
        return self._listening.unheard()

    def setup_call(self, args: Any, kwargs: Any) -> Reaction:
        return self._listening.until_return(quiet=True) if self._listening.hears() else None

    def next_batch(self, args: Any, kwargs: Any) -> Reaction:
        return self._listening.while_loading() if self._listening.hears() else None

    def enter_saving_hooks(self, args: Any, kwargs: Any) -> Reaction:
        listening = self._listening
        return self._deep.saving_hooks(args[0]) if listening.on and listening.hears() else None


def _has_trainable_weights(target: Any) -> bool:
    module = getattr(target, "__self__", target)
    if not torch.is_grad_enabled() or not isinstance(module, nn.Module):
        return False
    return any(each.requires_grad for each in module.parameters())
