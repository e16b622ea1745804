"""A layer behind whose activation no gradient comes back, from any unit and any sample.

A gradient of 0 alone proves nothing: a gate that starts at 0 gives one too, and so does an expert
that no token chose. So where a layer has one, its activation's node is watched in backward.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress
from operator import not_
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.not_learning.spans import SUSTAINED, Reason, Span
from gradaudit.hooks import built
from gradaudit.model.audited import AuditedModel
from gradaudit.sites import Place
from gradaudit.tensors import graph
from gradaudit.torch_internals.modes import no_dispatch_modes, no_function_modes
from gradaudit.torch_internals.tensors import local_part

# `CopySlices` is an activation that works in place on a view, as after a linear layer over tokens.
_ACTIVATIONS = frozenset(
    "Relu Threshold Hardtanh Hardswish Hardsigmoid Gelu Silu Mish Elu Softplus Sigmoid Tanh Clamp"
    " ClampMin CopySlices".split()
)
_LONGEST_PAUSE = 4096


class DeadLayers:
    def __init__(self, context: Context, model: AuditedModel, guarded: Callable[..., Any]) -> None:
        self._context, self._model, self._guarded = context, model, guarded
        self.span: Span | None = None
        # The ids of the parameters whose activations are watched in each backward.
        self.suspects: set[int] = set()
        # The step in which the suspects showed, and whether that was the model's first.
        self._since = (0, False)
        self._next_round = self._pause = 0
        self._hooks: list[RemovableHandle] = []
        # For each call of an activation: its layer's parameters, and whether it let nothing back.
        self._seen: list[tuple[Sequence[Tensor], Tensor]] = []

    def look(self) -> None:
        model, span = self._model, self.span
        if self.suspects or (span is None and not (model.idle_layers or 0 in model.part_norms)):
            return
        idle = chain(compress(model.parts, map(not_, model.part_norms)), model.idle_layers)
        found = set(map(id, chain.from_iterable(idle)))
        if span is not None and span.reason is not None:
            if id(model.network.parameters[span.reason.parameters[0]]) in found:
                span.length = model.step - span.born.step
                span.report()
            else:
                self._clear()
        elif model.round >= self._next_round and model.backend.audits_deeply():
            self.suspects, self._since = found, (model.measured_step, model.rounds == 1)

    def before_backward(self, roots: Sequence[Tensor]) -> None:
        self.remove_hooks()
        for node in graph.nodes_behind(roots):
            if graph.kind_of(node) in _ACTIVATIONS:
                layer = list(map(self._model.backend.parameter_behind, _parameters_before(node)))
                if layer and self.suspects.issuperset(map(id, layer)):
                    hook = functools.partial(self._guarded, self._note, layer)
                    self._hooks.append(node.register_hook(hook))

    def _note(
        self,
        layer: Sequence[Tensor],
        passed: Sequence[Tensor | None],
        given: Sequence[Tensor | None],
    ) -> None:
        back, arrived = passed[0], given[0]
        if type(back) is Tensor and type(arrived) is Tensor and back.layout == torch.strided:
            with no_function_modes(), no_dispatch_modes():
                dead = arrived.any()
                if self._model.backend.holds_whole_model:
                    # Weights that all start at 0 let nothing arrive either, and never will.
                    dead = dead | ~torch.stack([local_part(p).any() for p in layer]).any()
                self._seen.append((layer, (dead & ~back.any()).view(1).byte()))

    def before_measurement(self) -> None:
        self.remove_hooks()
        seen, self._seen = self._seen, []
        judge = functools.partial(self._guarded, self._judge, [layer for layer, _ in seen])
        if seen:
            self._model.readings.ask([flag for _, flag in seen], judge)
        else:
            self._clear()

    def _judge(self, layers: Sequence[Sequence[Tensor]], read: list[bytes]) -> None:
        calls = list(zip(layers, map(any, read), strict=True))
        alive = {id(each) for layer, dead in calls if not dead for each in layer}
        # Backward reaches the last layer first.
        dead = {id(p): p for layer in reversed(layers) for p in layer if id(p) not in alive}
        self.suspects &= dead.keys()
        if not self.suspects:
            self._clear()
            return
        step, first = self._since
        span = self.span = self.span or Span(self._context, self._model, step, from_the_start=first)
        span.length += 1
        span.reason = self._reason([p for key, p in dead.items() if key in self.suspects])
        if span.length >= SUSTAINED:
            self.suspects = set()
            span.report()

    def _reason(self, parameters: list[Tensor]) -> Reason:
        model = self._model
        dead = set(map(id, parameters))
        names = [name for name, each in model.network.parameters.items() if id(each) in dead]
        module = names[0].rpartition(".")[0]
        # A sharding wrapper has built its own parameters.
        line = built.of(model.network.parameters[names[0]]).line
        return Reason(
            f"every unit of `{module or model.network.class_name}` is dead",
            "Its activation is flat for every sample, so no gradient comes back through it, to this"
            " layer or to those before it.",
            "Check how its weights and bias start, and the scale of its input. If it died during"
            " training, lower the learning rate or use a leaky activation.",
            Place((line,) if line and model.backend.holds_whole_model else (), module),
            names,
            # A ReLU may also be a hinge, whose margin every sample has met.
            may_be_meant=bool(model.losses) and not any(model.losses),
        )

    def _clear(self) -> None:
        """A layer that is merely unused is looked at ever more rarely."""
        if self.span is not None:
            self.span.end()
        self.span, self.suspects = None, set()
        self._pause = min(2 * self._pause + 1, _LONGEST_PAUSE)
        self._next_round = self._model.round + self._pause

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _parameters_before(activation: Node) -> Iterator[Tensor]:
    """Those of the layer whose output it takes as it is."""
    for layer in graph.sources_of(activation.next_functions[0][0]):
        for operand, _ in layer.next_functions:
            yield from graph.leaves_of(graph.sources_of(operand))
