"""Which calls of the script are heard one by one, and which are taken whole or not at all."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit import nested, torch_internals
from gradaudit.detecting.detector import Detector
from gradaudit.host.events import Reaction, Receiver
from gradaudit.loop.forward import Forwards
from gradaudit.loop.parts import Parts
from gradaudit.torch_internals.compiler import compiled_inside, is_compiled
from gradaudit.torch_internals.engine import in_backward
from gradaudit.torch_internals.modes import in_graph_capture, in_transform
from gradaudit.watch import calls
from gradaudit.watch.model import AuditedModel
from gradaudit.watch.recorder import has_gradients
from gradaudit.watch.tape import CALL


class Calls(Receiver):
    def __init__(self, parts: Parts, forwards: Forwards) -> None:
        context, detectors, _, self._deep, self._listening, self._discovery = parts
        self._tell = detectors.tell
        self._models = context.models
        self._recorder = context.recorder
        self._forwards = forwards
        self._records = torch_internals.has(torch_internals.REPLAY)
        self._without_models: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()

    def operation(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Reaction:
        name, listening = calls.name_of(function), self._listening
        if name is None or not listening.on_training_thread() or in_transform():
            return None
        if listening.taping() and name not in calls.WITHOUT_GRADIENT:
            self._notice_parameters(args, kwargs)
        deep = self._deep.operation(function, name, args, kwargs) if self._deep.running else None
        taped = None
        if listening.loading:
            self._recorder.note_write(calls.written(function, name, args, kwargs))
        elif listening.taping():
            if name in calls.INSPECTIONS and args and isinstance(args[0], Tensor):
                self._tell(Detector.value_inspected, name, args[0])
            taped = self._recorder.begin_operation(function, name, args, kwargs)

        def finish(result: Any, error: BaseException | None) -> None:
            if error is None and deep is not None:
                deep(result)
            if error is None and taped is not None:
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
            if models := self._models.unwrapped_in(module):
                return self._forward(models, [module], module, args[1:], kwargs, compiled)
            if not self._listening.on and not torch.is_grad_enabled():
                return self._listening.until_return(quiet=True)
        return self._whole(module, args[1:], kwargs, quiet=compiled)

    def _may_begin_forward(self) -> bool:
        """Whether the script's own loop makes this call, and some model has no wrapper."""
        listening = self._listening
        if not self._discovery.active or not listening.outside_models() or in_backward():
            return False
        if listening.in_operation():
            return False
        if not (listening.hears() or (torch.is_grad_enabled() and self._discovery.claim_thread())):
            return False
        self._discovery.refresh()
        return bool(self._models.unwrapped)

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
        if listening.taping() or not listening.on or not listening.hears() or in_transform():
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
        if wanted and self._may_begin_forward():
            return self._compiled_without_wrapper(function, args, kwargs)
        if self._listening.on:
            return self._whole(function, args, kwargs, quiet=True)
        if not (wanted and self._listening.idle() and self._listening.hears()):
            return None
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
        """A call that the tape takes whole. With `quiet`, so does a deep audit."""
        listening = self._listening
        if not listening.hears() or not listening.on or not (quiet or listening.taping()):
            return None
        if in_transform():
            return listening.until_return(quiet=True)
        taped = listening.taping()
        if taped and self._recorder.early:
            weights = list(target.parameters()) if isinstance(target, nn.Module) else []
            taped = has_gradients((args, kwargs, weights[:64]))
            quiet |= not taped
        then = self._deep.unheard_call(target, args, kwargs)
        entry = self._recorder.begin_call(CALL, target, args, kwargs) if taped else None
        return listening.until_return(quiet=quiet, entry=entry, then=then)

    def unheard_call(self, args: Any, kwargs: Any) -> Reaction:
        return self._listening.unheard()

    def next_batch(self, args: Any, kwargs: Any) -> Reaction:
        """A batch that is fetched before backward is no part of the loss, but may overwrite one."""
        listening = self._listening
        return listening.while_loading() if listening.on and listening.hears() else None

    def enter_saving_hooks(self, args: Any, kwargs: Any) -> Reaction:
        listening = self._listening
        return self._deep.saving_hooks(args[0]) if listening.on and listening.hears() else None
