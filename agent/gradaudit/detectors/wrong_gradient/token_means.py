"""Micro-batches or ranks that each take the mean over their own tokens, of which they have very
unequal numbers. A token of a short batch then weighs more than it would in one large batch."""

import functools
import linecache
import math
import statistics
import zlib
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
from gradaudit.torch_internals.tensors import node_of

# The mean error of so many steps decides, since that of one is a matter of luck.
_STEPS = 4
_WARNED, _MENTIONED = 0.2, 0.1
_REDUCTIONS = ("cross_entropy", "nll_loss", "sum")
_Upstream = Sequence[Tensor | None]


class _Part(NamedTuple):
    """What one backward of one rank has added to the step's gradient."""

    tokens: float
    # Of all its tokens together.
    weight: float
    gradient: list[float]
    # Equal for parts that one line computes, with the same parameters. Others are other tasks.
    task: int
    # Its loss is known to be one over tokens: a cross-entropy, or a sum with masked terms.
    has_tokens: bool


class _Term(NamedTuple):
    """A loss that the backward under way has reached."""

    tokens: int
    weight: float
    place: Place
    is_cross_entropy: bool
    masked: bool
    # Its tokens have weights of their own.
    uneven: bool = False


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
        # For the backward under way: its losses, and the parameters with the sum of their sketches.
        self._terms: list[_Term] = []
        self._reached: set[str] = set()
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
        name, inputs = operation.name, operation.inputs
        if self._step is None or self.audit is None or name not in _REDUCTIONS:
            return
        if not isinstance(result, Tensor) or (node := node_of(result)) is None:
            return
        if not all(map(is_plain, (result, *inputs))):
            return
        if name == "sum" and inputs[0].ndim and not result.ndim:
            terms = inputs[0].detach().count_nonzero(), inputs[0].numel()
            hook = self._hook(self._note_sum, self.audit.place(), *terms)
        elif name != "sum" and len(inputs) == 2 and not inputs[1].is_floating_point():
            counted = inputs[1] != operation.kwargs.get("ignore_index", -100)
            is_mean = operation.kwargs.get("reduction", "mean") == "mean"
            hook = self._hook(self._note_cross_entropy, self.audit.place(), counted, is_mean)
        else:
            return
        self._has_loss = True
        node.register_prehook(hook)

    def _hook(self, function: Any, *args: Any) -> Any:
        return functools.partial(handle, self.guarded, function, *args)

    def _note_cross_entropy(
        self, place: Place, counted: Tensor, is_mean: bool, upstream: _Upstream
    ) -> None:
        if upstream[0] is None:
            return
        weights = upstream[0].detach().double().expand(counted.shape)[counted]
        if tokens := len(weights := weights[weights != 0]):
            weight = float(weights.mean() if is_mean else weights.sum())
            uneven = not math.isclose(weights.min(), weights.max(), rel_tol=0.01)
            self._terms.append(_Term(tokens, weight, place, True, tokens < counted.numel(), uneven))

    def _note_sum(self, place: Place, counted: Tensor, size: int, upstream: _Upstream) -> None:
        """As in `(losses * mask).sum() / mask.sum()`, where each term that is not 0 is a token."""
        is_news = sum(not each.is_cross_entropy for each in self._terms) < 2
        if is_news and upstream[0] is not None and (tokens := int(counted)):
            weight = tokens * float(upstream[0].detach().abs())
            self._terms.append(_Term(tokens, weight, place, False, tokens < size))

    def before_backward(self, backward: Backward) -> None:
        has_loss, self._has_loss, self._terms, self._gradient = self._has_loss, False, [], None
        self._reached = set()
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
            self._reached.add(name)
            self._gradient = (
                own if self._gradient is None else self._gradient + own.to(self._gradient)
            )

    def backward_ended(self, backward: Backward) -> None:
        while self._handles:  # A parameter's node may outlive the step.
            self._handles.pop().remove()
        step, terms = self._step, [x for x in self._terms if x.is_cross_entropy] or self._terms
        if step is not None and terms and self._gradient is not None:
            term, gradient = terms[0], self._gradient.tolist()
            step.place = step.place or term.place
            step.masked |= term.masked
            step.unclear |= len(terms) > 1 or term.uneven
            # Their text, since scripts repeat the same lines with and without `no_sync`.
            lines = [linecache.getline(x.file, x.number).strip() for x in term.place.stack]
            task = zlib.crc32(repr((lines, sorted(self._reached))).encode())
            has_tokens = term.is_cross_entropy or term.masked
            step.parts.append(_Part(term.tokens, term.weight, gradient, task, has_tokens))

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
    """0 unless the parts are of one task and weigh the same. Otherwise their weights are meant."""
    weights = [each.weight for each in parts]
    if len({each.task for each in parts}) > 1 or not any(each.has_tokens for each in parts):
        return 0.0
    if not math.isclose(min(weights), max(weights), rel_tol=0.01):
        return 0.0
    gradients = torch.tensor([each.gradient for each in parts], device="cpu").view(-1, WIDTH)
    tokens = torch.tensor([float(each.tokens) for each in parts], device="cpu")
    return difference_in_direction(gradients.sum(0), tokens @ gradients)
