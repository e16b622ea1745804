"""Micro-batches or ranks that each take the mean over their own tokens, of which they have very
unequal numbers. A token of a short batch then weighs more than it would in one large batch."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradaudit import sites
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.deep import Audit, Operation
from gradaudit.detectors.base.detector import Backward
from gradaudit.detectors.wrong_gradient.check import Check, Flaw, percent
from gradaudit.detectors.wrong_gradient.peers import MOST_RANKS, Notes
from gradaudit.detectors.wrong_gradient.sketches import WIDTH, difference_in_direction, sketch
from gradaudit.hooks.route import handle
from gradaudit.model.audited import AuditedModel
from gradaudit.record.held_values import is_plain
from gradaudit.sites import Place
from gradaudit.tensors import graph

# The mean error of so many steps decides, since that of one is a matter of luck.
_STEPS = 4
_WARNED, _MENTIONED = 0.2, 0.1


class _Part(NamedTuple):
    """What one backward of one rank has added to the step's gradient."""

    tokens: float
    # Of all its tokens together.
    weight: float
    gradient: list[float]


@dataclass(eq=False)
class _Step:
    model: AuditedModel
    number: int
    place: Place | None = None
    parts: list[_Part] = field(default_factory=list)
    # Some labels were ignored, so the counts may differ between ranks.
    masked: bool = False
    # It has several such losses in one backward, or tokens with weights of their own.
    unclear: bool = False
    notes: Notes | None = None


class TokenMeans(Check):
    name = "token_means"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._step: _Step | None = None
        self._waiting: list[_Step] = []
        self._has_loss = False
        # For the backward under way: each loss's tokens and weight, and the sum of its sketches.
        self._terms: list[tuple[float, float]] = []
        self._gradient: Tensor | None = None
        self._handles: list[Any] = []
        self._audited: dict[AuditedModel, int] = defaultdict(int)
        self._errors: dict[Any, list[tuple[float, _Step, Sequence[_Part]]]] = defaultdict(list)

    def audit_began(self, audit: Audit) -> None:
        super().audit_began(audit)
        self._step = _Step(audit.model, audit.step) if self.audit else None

    def audit_abandoned(self) -> None:
        self._step = None

    def after_operation(self, operation: Operation, outputs: list[Tensor], result: Any) -> None:
        step, inputs = self._step, operation.inputs
        if (
            step is None
            or self.audit is None
            or operation.name not in ("cross_entropy", "nll_loss")
        ):
            return
        if len(inputs) != 2 or inputs[1].is_floating_point() or not is_plain(inputs[1]):
            return
        if isinstance(result, Tensor) and result.requires_grad and is_plain(result):
            counted = inputs[1] != operation.kwargs.get("ignore_index", -100)
            step.place, self._has_loss = step.place or self.audit.place(), True
            is_mean = operation.kwargs.get("reduction", "mean") == "mean"
            result.register_hook(self._hook(self._note_weights, step, counted, is_mean))

    def _hook(self, function: Any, *args: Any) -> Any:
        return functools.partial(handle, self.guarded, function, *args)

    def _note_weights(self, step: _Step, counted: Tensor, is_mean: bool, upstream: Tensor) -> None:
        weights = upstream.detach().double().expand(counted.shape)[counted]
        weights = weights[weights != 0]
        step.masked |= len(weights) < counted.numel()
        if len(weights):
            step.unclear |= not math.isclose(weights.min(), weights.max(), rel_tol=0.01)
            self._terms.append((len(weights), float(weights.mean() if is_mean else weights.sum())))

    def before_backward(self, backward: Backward) -> None:
        has_loss, self._has_loss, self._terms, self._gradient = self._has_loss, False, [], None
        if self._step is None or not has_loss:
            return
        for node in graph.nodes_behind(backward.roots):
            for name in self.names_of_model(self._step.model, graph.leaves_of([node])):
                self._handles.append(node.register_prehook(self._hook(self._add_gradient, name)))

    @staticmethod
    def names_of_model(model: AuditedModel, leaves: list[Tensor]) -> list[str]:
        keys = (id(model.backend.parameter_behind(each)) for each in leaves)
        return [model.network.names[key] for key in keys if key in model.network.names]

    def _add_gradient(self, name: str, gradients: Sequence[Tensor | None]) -> None:
        if (gradient := gradients[0]) is not None and gradient.layout == torch.strided:
            own = sketch(gradient, name)
            self._gradient = (
                own if self._gradient is None else self._gradient + own.to(self._gradient)
            )

    def backward_ended(self, backward: Backward) -> None:
        while self._handles:  # A parameter's node may outlive the step.
            self._handles.pop().remove()
        if self._step is not None and self._terms and self._gradient is not None:
            self._step.unclear |= len(self._terms) > 1
            self._step.parts.append(_Part(*self._terms[0], self._gradient.tolist()))

    def gradients_cleared(self, model: AuditedModel) -> None:
        if self._step is not None and self._step.model is model and model.step == self._step.number:
            self._step.parts.clear()

    def audit_ended(self) -> None:
        super().audit_ended()
        step, self._step = self._step, None
        while self._handles:
            self._handles.pop().remove()
        if step is not None and step.unclear:
            self.not_run("the loss has several terms, or weighs its tokens by itself")
        elif step is not None and step.parts:
            self._share(step)
        waiting, self._waiting = self._waiting, []
        for each in waiting:
            self._collect(each)

    def _share(self, step: _Step) -> None:
        ranks, counts = _replicas(step.model), {each.tokens for each in step.parts}
        if len(ranks) > 1:
            step.notes = Notes.of(self.context, f"tokens/{step.model.key}/{step.number}")
            if step.notes is not None and step.notes.rank in ranks:
                step.notes.leave(step.parts)
        if step.notes is None or step.notes.rank == ranks[0]:
            self._waiting = [*self._waiting[-_STEPS:], step]
        self._audited[step.model] += 1
        may_differ = len(counts) > 1 or (step.masked and len(ranks) > 1)
        if may_differ and self._audited[step.model] < _STEPS:
            self.context.audit_soon(step.model)

    def _collect(self, step: _Step) -> None:
        parts = step.parts
        if step.notes is not None:
            if (shared := step.notes.read(_replicas(step.model))) is None:
                self._waiting.append(step)
                return
            parts = [_Part(*each) for of_a_rank in shared for each in of_a_rank]
        if len(parts) > 1 and step.place is not None:
            errors = self._errors[step.model, sites.user_line(step.place.stack)]
            errors.append((_error_of(parts), step, parts))
            if len(errors) % _STEPS == 0:
                self._judge(errors)

    def model_removed(self, model: AuditedModel) -> None:
        self.audit_ended()
        for key in [each for each in self._errors if each[0] is model]:
            if len(errors := self._errors.pop(key)) > 1:
                self._judge(errors)
        self._audited.pop(model, None)
        self._waiting = [each for each in self._waiting if each.model is not model]

    def _judge(self, errors: list[tuple[float, _Step, Sequence[_Part]]]) -> None:
        known = [each for each in errors if math.isfinite(each[0])]
        if not known or (size := statistics.fmean(error for error, *_ in known)) < _MENTIONED:
            self.passed()
            return
        (_, first, _), (*_, parts) = known[0], max(known, key=lambda each: each[0])
        counts = [int(each.tokens) for each in parts]
        who = "ranks" if len(parts) == len(_replicas(first.model)) else "micro-batches"
        self.report(
            Flaw(
                model=first.model,
                step=first.number,
                place=first.place or Place(),
                severity="warning" if size >= _WARNED else "info",
                summary=f"{who} each average over their own tokens, which turns the gradient by"
                f" {percent(size)}",
                why=f"One step's {who} had from {min(counts):,} to {max(counts):,} tokens and"
                " equal weights, so a token of a short one counts more than in one large batch.",
                fix='Use `reduction="sum"`, and divide by the number of tokens in the whole step.',
                size=size,
                parameters=[
                    n for n, p in first.model.network.parameters.items() if p.requires_grad
                ],
                notes=[f"The size is the mean of {len(known)} steps."],
            )
        )


def _replicas(model: AuditedModel) -> Sequence[int]:
    """The first ranks whose gradients a wrapper averages."""
    averages = model.backend.wrapper_name and not model.backend.values_cross_ranks
    return model.backend.ranks[:MOST_RANKS] if averages else (0,)


def _error_of(parts: Sequence[_Part]) -> float:
    """0 unless the parts weigh the same. Otherwise the script has chosen their weights."""
    weights = [each.weight for each in parts]
    if not math.isclose(min(weights), max(weights), rel_tol=0.01):
        return 0.0
    gradients = torch.tensor([each.gradient for each in parts], device="cpu").view(-1, WIDTH)
    tokens = torch.tensor([float(each.tokens) for each in parts], device="cpu")
    return difference_in_direction(gradients.sum(0), tokens @ gradients)
