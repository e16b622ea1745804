"""A gradient that is exactly 0 for the whole model, step after step."""

import math
from collections.abc import Iterator
from itertools import takewhile

import torch
from torch import Tensor

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.not_learning.spans import SUSTAINED, Reason, Span, another_model_learns
from gradaudit.diagnose.rows.matching import IGNORED
from gradaudit.model.audited import AuditedModel
from gradaudit.record.entries import BACKWARD, Entry, ExternalTensor, needed_for
from gradaudit.record.held_values import is_plain
from gradaudit.sites import Place, Stack

_SUMMARY = "the gradient is 0 in every step"
_INPUTS = 16


class ZeroGradient:
    def __init__(self, context: Context, model: AuditedModel) -> None:
        self._context, self._model = context, model
        self.span: Span | None = None
        # In the span's latest look: the calls that took only ignored labels, and only zeros.
        self._ignored: Stack | None = None
        self._zeros: Stack | None = None
        self._backward: Stack = ()

    def look(self, *, may_report: bool) -> None:
        """Before a measurement, so the step is on record and those before it have been judged."""
        if (span := self.catch_up()) is not None:
            if span.finding is None:
                self._inspect_inputs()
            if may_report and span.length >= SUSTAINED:
                span.report()

    def catch_up(self) -> Span | None:
        model, span = self._model, self.span
        if span is None and (not model.course or model.course[-1][1] != 0):
            return None
        zeros = list(takewhile(lambda each: each[1] == 0, reversed(model.course)))
        unbroken = len(zeros) == len(model.course)
        if span is not None and not (unbroken or (zeros and zeros[-1][0] <= span.born.step)):
            span.end()
            span = None
        if span is None and zeros:
            span = Span(self._context, model, zeros[-1][0], from_the_start=unbroken)
        self.span = span
        if span is not None:
            span.length = zeros[0][0] + 1 - span.born.step
            span.reason = span.reason if span.finding else self._reason(span)
        return span

    def _reason(self, span: Span) -> Reason | None:
        context, model = self._context, self._model
        if context.findings.stands("missing_gradient", model):
            return None
        if self._ignored is not None:
            return Reason(
                f"every label is ignored, so {_SUMMARY}",
                f"All the labels that this call gets are {IGNORED}, which the loss leaves out.",
                "Check the code that masks the labels, and that truncation leaves the answers in.",
                Place(self._ignored),
                never_meant=True,
            )
        waits = another_model_learns(context, model)
        if any(map(math.isnan, model.losses)):
            return Reason(
                f"the loss is NaN, and {_SUMMARY}",
                "A mean over no elements gives that, as when every label is ignored.",
                "Check the code that masks the labels, and that truncation leaves the answers in.",
                Place(self._backward),
            )
        if not model.losses or any(model.losses):
            return Reason(
                _SUMMARY,
                "The loss depends on no weight, or is flat around them.",
                "Look for a clamp or an activation that has saturated, a factor of 0, weights that"
                " all start at 0, or float16 with no loss scale.",
                Place(self._backward),
                may_be_meant=waits,
            )
        if not span.from_the_start:
            return Reason(
                f"the loss has reached 0, and {_SUMMARY}",
                "The model may have met every margin, or all its answers get the same reward.",
                "If it has not converged, check the rewards, masks and weights of the loss.",
                Place(self._backward),
                may_be_meant=True,
            )
        zeros = " This line gets a tensor that holds only zeros." if self._zeros else ""
        return Reason(
            f"the loss is 0, and {_SUMMARY}",
            f"No sample counts in the loss, as when every advantage, weight or mask is 0.{zeros}",
            "Check that the rewards differ within a group, and that the mask keeps some tokens.",
            Place(self._zeros or self._backward),
            may_be_meant=waits,
        )

    def _inspect_inputs(self) -> None:
        entries = self._context.record.entries
        ends = [each for each in entries if each.kind == BACKWARD or each.contains_backward][-1:]
        self._backward = ends[0].stack if ends else ()
        inputs = list(_inputs_of(needed_for(entries, ends)))[-_INPUTS:]
        places = [(entry.stack, each.dtype == torch.int64) for entry, each in inputs]

        def note(read: list[bytes]) -> None:
            found = [place for place, flag in zip(places, read, strict=True) if any(flag)]
            self._ignored = next((stack for stack, labels in reversed(found) if labels), None)
            self._zeros = next((stack for stack, labels in found if not labels), None)

        empty = (each == (IGNORED if each.dtype == torch.int64 else 0) for _, each in inputs)
        self._model.readings.ask([each.all().view(1).byte() for each in empty], note)


def _inputs_of(entries: list[Entry]) -> Iterator[tuple[Entry, Tensor]]:
    """The step's labels, and the other tensors that its loss was handed."""
    for entry in entries:
        for slot in entry.inputs:
            if type(slot) is ExternalTensor and not (slot.requires_grad or slot.overwritten):
                value = slot.value
                if is_plain(value) and value.ndim and value.numel():
                    if value.dtype == torch.int64 or not entry.models:
                        yield entry, value
