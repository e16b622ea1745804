"""Which steps are audited in depth, and what an audit hears while it runs."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradaudit import nested, sites, torch_internals
from gradaudit.detecting.context import Context
from gradaudit.detectors.deep_findings import DeepFindings
from gradaudit.detectors.missing_gradient.cuts import Cut, Cuts
from gradaudit.detectors.silent_mutation.mutations import Mutations, Write
from gradaudit.detectors.unregistered_parameter import Unregistered
from gradaudit.host.events import Finish
from gradaudit.sites import Place
from gradaudit.torch_internals.compiler import is_compiled, is_compiler_frame
from gradaudit.watch import calls
from gradaudit.watch.model import AuditedModel
from gradaudit.watch.updates import parameters_of

_FIRST_STEPS = 2
# A step that takes more forwards than this, as an evaluation with gradients does, is left.
_MAX_FORWARDS = 64
_MAX_OPERATIONS = 1_000_000


class _Audit:
    def __init__(self, context: Context, model: AuditedModel, findings: DeepFindings) -> None:
        models = [each for each in context.models.values() if not each.sharded]
        paths = functools.cache(context.module_paths)
        self.model = model
        self.step = model.step
        self.place: Callable[[], Place] = lambda: sites.current_place(paths())
        self.mutations = Mutations(functools.partial(findings.mutation, model))
        self.cuts = Cuts([p for each in models for p in each.parameters.values()], self.place)
        self.unregistered = Unregistered(context.models.values(), self.place)
        self.calling: list[AuditedModel] = []
        self.awaiting_backward: set[AuditedModel] = set()
        self.forwards = self.operations = 0
        self.after_update: Callable[[], None] | None = None


class DeepAudits:
    def __init__(self, context: Context) -> None:
        # Whether operations are wanted now. An audit rests between backward and the next forward.
        self.running = False
        self._context = context
        self._findings = DeepFindings(context)
        self._audit: _Audit | None = None
        self._audited: dict[str, int] = {}
        # The audit whose cuts have yet to be judged, at the optimizer's step.
        self._unjudged: _Audit | None = None

    def end(self) -> None:
        if self._audit is not None:
            self._audit.cuts.stop_following()
        self._audit, self.running = None, False

    def model_call(self, model: AuditedModel, training: bool) -> bool:
        """Return whether the call must go unheard."""
        audit = self._audit
        if audit is not None and not audit.calling and training:
            over = audit.model is model and model.step != audit.step
            if over or audit.forwards >= _MAX_FORWARDS:
                self.end()
        if self._audit is None and training and self._is_due(model):
            self._audited[model.pulse.model.key] = model.step
            self._audit = self._unjudged = _Audit(self._context, model, self._findings)
        audit = self._audit
        if audit is None:
            return False
        audit.calling.append(model)
        audit.forwards += 1
        audit.unregistered.note_forward()
        if training:
            audit.awaiting_backward.add(model)
            self.running = True
        compiled = any(is_compiler_frame(each.f_code) for each in sites.frames())
        if compiled or model.sharded:
            audit.cuts.trust(model.parameters.values())
        return compiled or model.sharded

    def _is_due(self, model: AuditedModel) -> bool:
        every = self._context.options.deep_every
        if not every or model.sharded or not torch_internals.has(torch_internals.DEEP):
            return False
        due = model.step < _FIRST_STEPS or model.step % every == 0
        return due and self._audited.get(model.pulse.model.key) != model.step

    def model_returned(self) -> None:
        if self._audit is not None and self._audit.calling:
            self._audit.calling.pop()
            self._audit.mutations.skip_nodes()

    def operation(
        self, function: Callable[..., Any], name: str, args: Any, kwargs: Any
    ) -> Callable[[Any], None] | None:
        audit = self._audit
        if audit is None:
            return None
        audit.operations += 1
        self.running &= audit.operations < _MAX_OPERATIONS
        inputs = nested.find((args, kwargs) if kwargs else args)
        written = calls.written(function, name, args, kwargs)
        audit.mutations.look_outside()
        after_write = None
        if written:
            after_write = audit.mutations.before_write(
                written, lambda: Write("user", audit.place(), name), rebinds=name == calls.SET_DATA
            )
        if audit.calling:
            audit.unregistered.note(audit.calling[-1], inputs)

        def finish(result: Any) -> None:
            outputs = nested.find(result) or written
            if after_write is not None:
                after_write()
            if name in ("numpy", "__array__"):
                audit.mutations.note_shared(args[0])
            if not audit.cuts.inside_function:
                audit.mutations.note_new_nodes(outputs)
            audit.cuts.note(name, args, inputs, outputs, result)

        return finish

    def opaque_call(self, target: Any, args: Any, kwargs: Any) -> Finish | None:
        """A custom Function, or code that goes unheard. Its nodes are seen once it returns."""
        audit = self._audit
        if audit is None or not self.running:
            return None
        owner = getattr(target, "__self__", target)
        is_function = isinstance(owner, type)
        inputs = nested.find((args, kwargs))
        audit.cuts.inside_function += is_function

        def finish(result: Any, _error: BaseException | None) -> None:
            audit.cuts.inside_function -= is_function
            outputs = nested.find(result)
            if isinstance(owner, nn.Module) and is_compiled(owner):
                audit.cuts.trust(owner.parameters())
            if not audit.cuts.inside_function:
                audit.mutations.note_new_nodes(outputs)
            audit.cuts.pass_through(inputs, outputs)

        return finish

    def saving_hooks(self, context: Any) -> Finish | None:
        if self._audit is None or not self.running:
            return None
        hooks = context.pack_hook, context.unpack_hook
        context.pack_hook, context.unpack_hook = self._audit.mutations.wrap_hooks(*hooks)

        def finish(_result: Any, _error: BaseException | None) -> None:
            context.pack_hook, context.unpack_hook = hooks

        return finish

    def buffer_sync(self, model: AuditedModel) -> Callable[[], None] | None:
        if self._audit is None:
            return None
        write = Write("ddp_buffer_sync", Place(sites.current_stack()))
        return self._audit.mutations.before_write(model.root.buffers(), lambda: write)

    def before_backward(self, roots: Sequence[Tensor], keeps_graph: bool) -> None:
        if (audit := self._audit) is not None:
            audit.mutations.keeps_graph = keeps_graph
            audit.mutations.look_outside()
            audit.cuts.note_backward(roots)
            for stray in audit.unregistered.take_trained(roots):
                self._findings.unregistered(stray)

    def after_backward(self, reduced: Iterable[AuditedModel], keeps_graph: bool) -> None:
        if (audit := self._audit) is not None:
            audit.awaiting_backward.difference_update(reduced)
            waiting = any(not model.accumulating for model in audit.awaiting_backward)
            self.running &= keeps_graph or waiting

    def before_update(self, optimizer: Optimizer) -> None:
        if (audit := self._audit) is not None:
            write = Write("optimizer", Place(sites.current_stack()))
            audit.after_update = audit.mutations.before_write(
                parameters_of(optimizer), lambda: write
            )

    def after_update(self, optimizer: Optimizer) -> None:
        if (audit := self._audit) is not None and audit.after_update is not None:
            after, audit.after_update = audit.after_update, None
            after()
        self.report_cuts(optimizer)

    def report_cuts(self, optimizer: Optimizer | None) -> None:
        """Only a parameter that an optimizer is about to step is meant to have a gradient."""
        audit = self._unjudged
        if audit is None:
            return
        for cut in audit.cuts.found(parameters_of(optimizer) if optimizer else None):
            self._findings.cut(cut, stale=audit is not self._audit)
        if audit is not self._audit:
            self._unjudged = None

    def cut_of(self, parameters: Iterable[Tensor]) -> Cut | None:
        return next(iter(self._audit.cuts.found(parameters)), None) if self._audit else None

    def silence_cuts(self, model: AuditedModel) -> None:
        """They have been reported as the error that they cause."""
        if self._unjudged is not None:
            self._unjudged.cuts.trust(model.parameters.values())
