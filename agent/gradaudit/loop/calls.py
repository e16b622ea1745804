"""Which calls of the script are intercepted one by one, and which are taken whole or not at all."""

import functools
import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.detectors.base.detector import Detector
from gradaudit.guard import is_out_of_memory
from gradaudit.hooks import operations
from gradaudit.hooks.captures import in_graph_capture
from gradaudit.hooks.events import Finish, Instead, Reaction
from gradaudit.hooks.operations import Facts
from gradaudit.hooks.patching import hide
from gradaudit.hooks.route import HIDDEN, IN_BACKWARD, IN_CALL, IN_OPERATION, LOADING, ROUTE
from gradaudit.loop.forward import Forwards
from gradaudit.loop.parts import Handlers, Parts
from gradaudit.measure.transfer import is_on_a_device
from gradaudit.model.audited import AuditedModel
from gradaudit.record.entries import CALL, Entry
from gradaudit.record.phases import AFTER_BACKWARD
from gradaudit.record.recorder import has_gradients
from gradaudit.tensors import nested
from gradaudit.torch_internals.compiler import compiled_inside, is_compiled
from gradaudit.torch_internals.engine import running_backward
from gradaudit.torch_internals.modes import in_transform
from gradaudit.torch_internals.tensors import count_users


class Calls(Handlers):
    def __init__(self, parts: Parts, forwards: Forwards) -> None:
        super().__init__(parts)
        self._forwards = forwards
        self._without_models: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()

    def operation(
        self, function: Callable[..., Any], facts: Facts, args: Any, kwargs: Any
    ) -> Reaction:
        in_loop = not ROUTE.inside & (IN_CALL | LOADING)
        in_step = in_loop and ROUTE.wants_step and not ROUTE.updating
        in_context = in_loop and ROUTE.wants_context
        audited = ROUTE.auditing and not ROUTE.updating
        if not (in_step or in_context or audited or ROUTE.inside & LOADING):
            self._verdicts.settle()  # The script could now change the weights unseen.
            ROUTE.mode.leave_soon()
            return None
        if in_transform() or in_graph_capture():
            return None
        may_write = facts.in_place or "out" in kwargs or "inplace" in kwargs
        written = operations.written(facts, args, kwargs) if may_write else ()
        if self._verdicts.pending is not None or self._verdicts.asserts.waiting:
            self._before_late_verdict(facts, args, kwargs, bool(written))
        if facts.name == operations.SET_GRAD:
            self._log.phase.touched_more = True
            return None
        if in_step:
            if facts.name in operations.INSPECTIONS and args and isinstance(args[0], Tensor):
                self._detectors.tell(Detector.value_inspected, facts.name, args[0])
            elif self._discovery.stale or self._may_be_unbegun():
                self._notice_parameters(facts, args, kwargs)
                audited = ROUTE.auditing
        deep = recorded = None
        if audited:
            deep = self._deep.operation(facts.name, function, args, kwargs, list(written))
        if in_step or in_context or written:
            call = (function, facts, args, kwargs, written)
            recorded = self._recorder.begin_operation(*call, in_step, in_context)
        finish = functools.partial(self._after_operation, recorded, deep, args, kwargs)
        if facts.name in operations.ASSERTING and not written and _may_trip(args):
            stack = self._recorder.sites.stack()
            return Instead(functools.partial(self._verdicts.asserts.call, stack), finish)
        return finish

    def _after_operation(
        self,
        recorded: Finish | None,
        deep: Callable[[Any], None] | None,
        args: Any,
        kwargs: Any,
        result: Any,
        error: BaseException | None,
    ) -> None:
        if deep is not None and error is None:
            deep(result)
        if recorded is not None:
            recorded(result, error)
        if error is not None:
            self._report_error(error, nested.in_operation((args, kwargs)))

    def _before_late_verdict(self, facts: Facts, args: Any, kwargs: Any, writes: bool) -> None:
        """Only an optimizer's weights are copied, so it must come before others can change."""
        name = facts.name
        if name in operations.READS or name == "__bool__" or (name == "cpu" and not kwargs):
            waits = bool(args) and is_on_a_device(args[0])
        elif writes or name in ("data", "detach", operations.SET_GRAD):
            operands = nested.in_operation((args, kwargs))
            weights = any(map(self._log.slots.is_weight, operands))
            waits = (weights and name != operations.SET_GRAD) or name.startswith(_AVERAGING)
            if self._log.phase.name == AFTER_BACKWARD:
                self._verdicts.start_measuring()
        else:
            return
        if waits:
            self._verdicts.settle()
            self._verdicts.asserts.settle()

    def _may_be_unbegun(self) -> bool:
        unwrapped = self._models.unwrapped
        return len(unwrapped) > 1 or not self._log.unreduced.keys() >= unwrapped.keys()

    def _notice_parameters(self, facts: Facts, args: Any, kwargs: Any) -> None:
        """With no wrapper and no module around it, an operation on a parameter begins a forward."""
        self._discovery.refresh()
        if torch.is_grad_enabled() and facts.name not in operations.WITHOUT_GRADIENT:
            used = [each for each in nested.in_operation((args, kwargs)) if each.requires_grad]
            if not self._models.by_parameter.keys().isdisjoint(map(id, used)):
                begun = self._log.unreduced
                models = [each for each in self._models.unwrapped_with(used) if each not in begun]
                if models and not in_graph_capture():
                    self._forwards.parameters_used(models)

    def module_call(self, args: Any, kwargs: Any) -> Reaction:
        module, models = args[0], self._models
        if id(module) in models.by_wrapper and models.wrapped_in(module):
            return None
        if (compiled := is_compiled(module)) and models.wrapped_in(compiled_inside(module)):
            return hide()
        compiled |= isinstance(module, torch.jit.ScriptModule)
        if self._may_begin_forward():
            if self._discovery.is_searching:
                self._discovery.notice_module(module)
            if models.unwrapped and (inside := models.unwrapped_in(module)):
                return self._forward(inside, [module], module, args[1:], kwargs, compiled)
            if not ROUTE.on and not torch.is_grad_enabled():
                ROUTE.enter(HIDDEN)
                return None
        return self._whole(module, args[1:], kwargs, hidden=compiled)

    def _may_begin_forward(self) -> bool:
        """Whether the script's own loop makes this call, and a model may have no wrapper."""
        if not ROUTE.finding_models or ROUTE.inside or running_backward() != -1:
            return False
        if get_ident() != ROUTE.thread:
            if not (torch.is_grad_enabled() and self._thread.claim(insist=False)):
                return False
        if self._discovery.stale:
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
            ROUTE.enter(ROUTE.inside | HIDDEN)
            return None
        self._thread.has_trained = True
        return self._forwards.call(models, modules, CALL, target, args, kwargs, compiled)

    def fast_path_call(self, args: Any, kwargs: Any) -> Reaction:
        return self._whole(args[0].forward, args[1:], kwargs, hidden=True)

    def function_apply(self, args: Any, kwargs: Any) -> Reaction:
        if not (ROUTE.on and ROUTE.is_current()):
            return None
        if any(self._wanted()) or in_transform():
            return self._whole(args[0].apply, args[1:], kwargs, hidden=False)
        return self._deep.whole_call(args[0], args[1:], kwargs)

    def grad(self, args: Any, kwargs: Any) -> Reaction:
        if ROUTE.inside & IN_BACKWARD or not ROUTE.is_current():
            return None
        inner = self._whole(torch.autograd.grad, args, kwargs, hidden=True)
        ROUTE.enter(ROUTE.inside | HIDDEN)

        def finish(result: Any, error: BaseException | None) -> None:
            if inner is not None:
                inner(result, error)
            if error is not None:
                roots = nested.find(args[0] if args else kwargs.get("outputs"))
                self._detectors.tell(Detector.backward_failed, roots, error)

        return finish

    def compiled_call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Reaction:
        """A compiled function may hold the call of the model, the loss, or the whole step."""
        if ROUTE.inside and not ROUTE.on:
            return None
        if (
            self._verdicts.pending is not None
            and ROUTE.is_current()
            and not torch.is_grad_enabled()
        ):
            self._verdicts.settle()  # It may be an update, whose hooks do not run there.
        wanted = self._records and torch.is_grad_enabled() and function not in self._without_models
        if wanted and self._may_begin_forward() and self._models.unwrapped:
            return self._compiled_without_wrapper(function, args, kwargs)
        idle = not (ROUTE.inside or ROUTE.updating) and get_ident() == ROUTE.thread
        if ROUTE.wants_step or ROUTE.auditing or not (wanted and idle):
            return self._whole(function, args, kwargs, hidden=True)
        self._recorder.before_model_call(())
        entry = self._recorder.begin_call(CALL, function, args, kwargs)
        ROUTE.enter(IN_CALL | HIDDEN)

        def finish(result: Any, _error: BaseException | None) -> None:
            self._recorder.end_call(entry, result)
            if not entry.models:
                self._without_models.add(function)

        return finish

    def _compiled_without_wrapper(
        self, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Reaction:
        """Nothing is reported from inside, so it is taken to run every model at first."""
        models = list(self._models.unwrapped)
        roots = [root for model in models for root in model.network.roots]
        inner = self._forward(models, roots, function, args, kwargs, compiled=True)
        entry = self._recorder.open

        def finish(result: Any, error: BaseException | None) -> None:
            if callable(inner):
                inner(result, error)
            if entry and not (error or entry.contains_backward or has_gradients(result)):
                self._without_models.add(function)

        return finish

    def _wanted(self) -> tuple[bool, bool]:
        """Whether the log wants a call that is made now for the step, and for the context."""
        in_loop = not ROUTE.inside & (IN_CALL | LOADING)
        return in_loop and ROUTE.wants_step and not ROUTE.updating, in_loop and ROUTE.wants_context

    def _whole(self, target: Any, args: Any, kwargs: Any, *, hidden: bool) -> Finish | None:
        """Record this call as one entry. `hidden` also hides it from deep audits."""
        in_step, in_context = self._wanted()
        if not (ROUTE.on and ROUTE.is_current() and (hidden or in_step or in_context)):
            return None
        if in_transform() or in_graph_capture():
            ROUTE.enter(ROUTE.inside | HIDDEN)
            return None
        if type(target) is nn.BCELoss and is_on_a_device(args[0] if args else None):
            return None  # Its one operation must be seen.
        if not in_step or self._recorder.early:
            learns = has_gradients((args, kwargs)) or _has_trainable_weights(target)
            if learns and not (in_step or hidden):
                return None  # It may call the model and compute the loss, which must be seen.
            in_step &= learns
            hidden |= not in_step and not ROUTE.auditing
        if self._verdicts.pending is not None and self._log.phase.name == AFTER_BACKWARD:
            self._verdicts.start_measuring()
        deep = self._deep.whole_call(target, args, kwargs) if ROUTE.auditing else None
        entry = recorded = None
        if in_step:
            entry = self._recorder.begin_call(CALL, target, args, kwargs)
        elif in_context and target is not torch.autograd.grad:
            recorded = self._recorder.context_call(CALL, target, args, kwargs)
        ROUTE.enter(ROUTE.inside | IN_CALL * bool(entry or recorded) | HIDDEN * hidden)
        return functools.partial(self._after_whole, entry, recorded, deep)

    def _after_whole(
        self,
        entry: Entry | None,
        recorded: Finish | None,
        deep: Finish | None,
        result: Any,
        error: BaseException | None,
    ) -> None:
        if entry is not None:
            self._recorder.end_call(entry, result)
        for finish in filter(None, (recorded, deep)):
            finish(result, error)
        if error is not None and (recorded is not None or is_out_of_memory(error)):
            self._report_error(error, [])

    def _report_error(self, error: BaseException, operands: list[Tensor]) -> None:
        self._verdicts.settle_in_time()
        self._detectors.tell(Detector.error_raised, error, operands)
        self._make_room(error)

    def distribution_built(self, args: Any, kwargs: Any) -> Reaction:
        if ROUTE.inside or get_ident() != ROUTE.thread:
            return None
        return lambda _result, error: None if error is None else self._report_error(error, [])

    def about_to_save(self) -> None:
        if ROUTE.is_current():
            self._verdicts.settle()
            self._verdicts.asserts.settle()

    def parameter_built(self) -> None:
        if ROUTE.is_current():
            self._discovery.drop_untrained()
            self._detectors.tell(Detector.parameter_built)

    def module_converted(self, args: Any, kwargs: Any) -> None:
        if ROUTE.is_current() and not ROUTE.inside:
            self._verdicts.settle()
            self._recorder.note_conversion()
            for model in self._models.holding(args[0]):
                self._models.release_memory(model)
                self._detectors.tell(Detector.model_converted, model)
            ROUTE.enter(HIDDEN)

    def tensors_swapped(self, args: Any, kwargs: Any) -> None:
        tensors = nested.find((args, kwargs))
        if any(weakref.getweakrefcount(each) or count_users(each) > 1 for each in tensors):
            if ROUTE.is_current():
                self._verdicts.settle()
                self._deep.end()
            self._log.let_go_of_tensors()
        hide()

    def setup_call(self, args: Any, kwargs: Any) -> None:
        if ROUTE.is_current():
            ROUTE.enter(ROUTE.inside | HIDDEN)

    def next_batch(self, args: Any, kwargs: Any) -> Reaction:
        """A batch that is fetched before backward is no part of the loss, but may overwrite one."""
        if get_ident() != ROUTE.thread or ROUTE.inside & IN_OPERATION:
            return None
        if self._verdicts.pending is not None:
            self._verdicts.poll()
        in_a_step = (ROUTE.wants_step and not self._recorder.early) or ROUTE.auditing
        ROUTE.enter(ROUTE.inside | (LOADING if in_a_step else HIDDEN))
        return self._log.note_batch

    def enter_saving_hooks(self, args: Any, kwargs: Any) -> Reaction:
        return self._deep.saving_hooks(args[0]) if ROUTE.on and ROUTE.is_current() else None

    def call_raised(self) -> None:
        self._recorder.open = None
        self._verdicts.return_to_present()
        self._deep.note_interruption()


# How scripts average weights, perhaps through aliases that are no parameters.
_AVERAGING = ("_foreach_", "lerp_")


def _may_trip(args: Any) -> bool:
    return bool(args) and type(args[0]) is Tensor and is_on_a_device(args[0])


def _has_trainable_weights(target: Any) -> bool:
    module = getattr(target, "__self__", target)
    if not torch.is_grad_enabled() or not isinstance(module, nn.Module):
        return False
    return any(each.requires_grad for each in module.parameters())
