"""Which steps are audited in depth, and what the detectors are told while an audit runs."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from gradaudit import sites, torch_internals
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.deep import Audit, DeepDetector, Operation, WholeCall
from gradaudit.detectors.base.dispatch import Detectors
from gradaudit.guard import absorb
from gradaudit.hooks.events import Finish
from gradaudit.hooks.route import ROUTE
from gradaudit.model.audited import AuditedModel
from gradaudit.tensors import nested
from gradaudit.torch_internals.compiler import is_compiler_frame

_FIRST_STEPS = 2
_STEPS_PUT_OFF = 32
# A script may build an optimizer for each sample. Only so many of their first steps are audited.
_MAX_FIRST_STEPS = 8
# A step that takes more calls than this, as an evaluation with gradients does, is left.
_MAX_WRAPPER_CALLS = 64
_MAX_MODULE_CALLS = 256
_MAX_OPERATIONS = 1_000_000


class DeepAudits:
    def __init__(self, context: Context, detectors: Detectors) -> None:
        self._context = context
        self._tell = detectors.tell
        # Between backward and the next forward it rests, and `ROUTE.auditing` is off.
        self.audit: Audit | None = None
        self._audited: dict[AuditedModel, int] = {}
        self._put_off: dict[AuditedModel, int] = {}
        self._first_steps: Counter[str] = Counter()
        self._awaiting_backward: set[AuditedModel] = set()
        self._calls = self._operations = 0

    def end(self) -> None:
        audit, self.audit, ROUTE.auditing = self.audit, None, False
        self._awaiting_backward.clear()
        if audit is not None:
            self._tell(DeepDetector.audit_ended)

    def put_off(self) -> None:
        """The device's memory has run out. The audit is made up for some steps later."""
        if (audit := self.audit) is not None:
            self._tell(DeepDetector.audit_abandoned)
            self.end()
            self._put_off[audit.model] = audit.step + _STEPS_PUT_OFF

    def audit_soon(self, model: AuditedModel) -> None:
        self._put_off.setdefault(model, model.step)

    def forget(self, model: AuditedModel) -> None:
        self._audited.pop(model, None)
        self._put_off.pop(model, None)
        self.end()

    def note_interruption(self) -> None:
        """An exception may have left a call before the audit learnt of its end."""
        if self.audit is not None and (self.audit.calling or self.audit.inside_function):
            self.end()

    def start_afresh(self) -> None:
        self._first_steps.clear()

    def model_call(self, models: Sequence[AuditedModel], training: bool, compiled: bool) -> bool:
        """Return whether the call must be hidden from the function mode."""
        model, audit, every = models[0], self.audit, self._context.options.deep_every
        usual = every and (model.backend.step % every == 0 or model.backend.step < _FIRST_STEPS)
        if audit is None and not (usual or self._put_off):
            return compiled
        try:
            return self._audited_call(models, training, compiled)
        except Exception as error:
            absorb(error)
            return True

    def _audited_call(self, models: Sequence[AuditedModel], training: bool, compiled: bool) -> bool:
        model, audit = models[0], self.audit
        if audit is not None and not audit.calling and training:
            over = audit.model in models and audit.model.step != audit.step
            limit = (
                _MAX_MODULE_CALLS if model in self._context.models.unwrapped else _MAX_WRAPPER_CALLS
            )
            if over or self._calls >= limit:
                self.end()
        if self.audit is None and training and self._is_due(model):
            self._begin(model)
        if self.audit is None:
            return compiled
        self.audit.calling.append(model)
        self._calls += 1
        if training:
            self._awaiting_backward.update(models)
            ROUTE.auditing = True
        compiled = compiled or any(is_compiler_frame(each.f_code) for each in sites.frames())
        intercepted = not compiled and self._can_audit(model)
        for each in models:
            self._tell(DeepDetector.model_entered, each, intercepted)
        return not intercepted

    def _can_audit(self, model: AuditedModel) -> bool:
        """The checks of a gradient need operations, and no way back to the script's parameters."""
        return model.backend.audits_deeply() or self._context.options.check

    def _is_due(self, model: AuditedModel) -> bool:
        every = self._context.options.deep_every
        if not every or self._audited.get(model) == model.step:
            return False
        if not self._can_audit(model) or not torch_internals.has(torch_internals.DEEP):
            return False
        if model in self._put_off:
            return model.step >= self._put_off[model]
        if model.step < _FIRST_STEPS and every > 1:
            return self._first_steps[model.key] < _MAX_FIRST_STEPS
        return model.step % every == 0

    def _begin(self, model: AuditedModel) -> None:
        self._audited[model] = model.step
        self._put_off.pop(model, None)
        self._context.recorder.states.clear()  # The script may have changed its layers.
        self._first_steps[model.key] += model.step < _FIRST_STEPS
        self._calls = self._operations = 0
        paths = functools.cache(self._context.models.module_paths)
        self.audit = Audit(model, model.step, lambda: sites.current_place(paths()), [])
        self._tell(DeepDetector.audit_began, self.audit)

    def model_returned(self) -> None:
        if self.audit is not None and self.audit.calling:
            self.audit.calling.pop()
            self._tell(DeepDetector.model_returned)

    def operation(
        self, name: str, function: Any, args: Any, kwargs: Any, written: list[Tensor]
    ) -> Callable[[Any], None]:
        self._operations += 1
        ROUTE.auditing &= self._operations < _MAX_OPERATIONS
        inputs = nested.in_operation((args, kwargs) if kwargs else args)
        operation = Operation(name, function, args, kwargs, inputs, written)
        self._tell(DeepDetector.before_operation, operation)

        def finish(result: Any) -> None:
            outputs = nested.in_operation(result) or operation.written
            self._tell(DeepDetector.after_operation, operation, outputs, result)

        return finish

    def whole_call(self, target: Any, args: Any, kwargs: Any) -> Finish | None:
        """A custom Function, or hidden code. Its nodes are seen once it returns."""
        audit = self.audit
        if audit is None or not ROUTE.auditing:
            return None
        owner = getattr(target, "__self__", target)
        call = WholeCall(owner, args, kwargs, nested.find((args, kwargs)))
        self._tell(DeepDetector.whole_call_began, call)
        audit.inside_function += call.is_function

        def finish(result: Any, _error: BaseException | None) -> None:
            audit.inside_function -= call.is_function
            self._tell(DeepDetector.whole_call_ended, call, nested.find(result))

        return finish

    def saving_hooks(self, hooks: Any) -> Finish | None:
        if not ROUTE.auditing:
            return None
        own = hooks.pack_hook, hooks.unpack_hook
        self._tell(DeepDetector.saving_hooks, hooks)

        def finish(_result: Any, _error: BaseException | None) -> None:
            hooks.pack_hook, hooks.unpack_hook = own

        return finish

    def buffer_sync(self, model: AuditedModel) -> Callable[[], None] | None:
        if self.audit is None:
            return None
        self._tell(DeepDetector.before_buffer_sync, model)
        return lambda: self._tell(DeepDetector.after_buffer_sync)

    def after_backward(self, measured: Iterable[AuditedModel], keeps_graph: bool) -> None:
        self._awaiting_backward.difference_update(measured)
        waiting = any(not model.backend.accumulating for model in self._awaiting_backward)
        ROUTE.auditing &= keeps_graph or waiting
