"""Gradients that are cleared between backward and the update."""

import struct

from gradaudit import sites
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.not_learning.spans import SUSTAINED, Reason, Span
from gradaudit.measure.measurement import joint_norm
from gradaudit.model.audited import AuditedModel
from gradaudit.model.registry import AuditedOptimizer
from gradaudit.sites import Place, Stack
from gradaudit.tensors.values import real_values
from gradaudit.torch_internals.tensors import local_part


class ClearedGradients:
    def __init__(self, context: Context, model: AuditedModel) -> None:
        self._context, self._model = context, model
        # The round and the line of the latest `zero_grad` that no update came before.
        self._cleared: tuple[int, Stack] | None = None
        self._first = True
        self.span: Span | None = None

    def note_cleared(self) -> None:
        last, model = self._model.updates.last, self._model
        if model.rounds and (last is None or last.step < model.measured_step):
            self._cleared = model.round, sites.current_stack()

    def before_update(self, update: AuditedOptimizer) -> None:
        model, first, self._first = self._model, self._first, False
        cleared, self._cleared = self._cleared, None
        last, backend = model.updates.last, model.backend
        if last is not None and last.step >= model.measured_step:
            return  # Another optimizer has had this step's gradient.
        if cleared is None or cleared[0] != model.round or backend.accumulating:
            self._end()
            return
        if backend.updates_in_backward or update.is_the_scripts_own:
            return  # It may have taken what it needs during backward.
        step, stack = model.measured_step, cleared[1]
        if not (gradients := model.network.gradients()):
            self._extend(step, stack, first)
            return

        def judge(read: list[bytes]) -> None:
            """They were set to zeros, or else the script has put its own in their place."""
            if struct.unpack("f", read[0])[0] == 0:
                self._extend(step, stack, first)
            else:
                self._end()

        norm = joint_norm([real_values(local_part(each)) for each in gradients], backend.device)
        model.readings.ask([norm.float().view(1)], judge)
        self.span = self.span or Span(self._context, model, step, from_the_start=first)

    def _extend(self, step: int, stack: Stack, first: bool) -> None:
        if not self._model.measured_healthy:  # That is how a script drops a step.
            self._end()
            return
        span = self.span = self.span or Span(self._context, self._model, step, from_the_start=first)
        span.length = span.length + 1 if span.finding is None else step + 1 - span.born.step
        span.reason = Reason(
            "the gradients are cleared between backward and the update",
            "The optimizer finds no gradient, so nothing that backward computed reaches a weight.",
            "Move this `zero_grad()` to after `step()`, or to before `backward()`.",
            Place(stack),
        )
        if span.length >= SUSTAINED:
            span.report()

    def _end(self) -> None:
        if self.span is not None:
            self.span.end()
            self.span = None
