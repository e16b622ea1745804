"""Gradients that are too small for float16, in a run that does not scale its loss."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.deep import Operation
from gradaudit.detectors.wrong_gradient.check import Check, Flaw, percent
from gradaudit.detectors.wrong_gradient.sketches import difference
from gradaudit.hooks.route import handle
from gradaudit.model.audited import MeasuredStep
from gradaudit.record.held_values import is_plain
from gradaudit.sites import Place
from gradaudit.torch_internals.engine import running_node
from gradaudit.torch_internals.tensors import node_of

_WARNED = 0.2
# Below 6e-5, float16 has steps of 6e-8, and so a rounding error of this size.
_ROUNDING = 2**-24 / 12**0.5
_LAYERS = frozenset("linear conv1d conv2d conv3d conv_transpose2d matmul addmm".split())


class Underflow(Check):
    name = "underflow"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._flaw: Flaw | None = None
        self._has_looked = self._is_done = False

    def after_operation(self, operation: Operation, outputs: list[Tensor], result: object) -> None:
        audit, narrow = self.audit, (each.dtype == torch.half for each in operation.inputs)
        if audit is None or self._is_done or not outputs or not is_plain(outputs[0]):
            return
        is_layer = operation.name in _LAYERS and outputs[0].dtype == torch.half
        widens = outputs[0].dtype == torch.float32 and any(narrow)
        if not (is_layer or widens) or (node := node_of(outputs[0])) is None:
            return
        hook = functools.partial(handle, self.guarded)
        if is_layer:
            node.register_prehook(functools.partial(hook, self._before_layer, audit.place()))
        for cast in [node, *(each for each, _ in node.next_functions)] * widens:
            if cast is not None and cast.name().startswith("ToCopyBackward"):
                cast.register_hook(functools.partial(hook, self._after_cast, audit.place()))

    def _before_layer(self, place: Place, gradients: Sequence[Tensor | None]) -> None:
        """What is left of a gradient that was computed in float16 shows how coarse it is."""
        if (gradient := gradients[0]) is not None and (count := int(gradient.count_nonzero())):
            typical = float(gradient.detach().float().norm()) / count**0.5
            self._judge(place, _ROUNDING / typical)

    def _after_cast(
        self, place: Place, narrow: Sequence[Tensor | None], wide: Sequence[Tensor | None]
    ) -> None:
        if narrow[0] is not None and wide[0] is not None and narrow[0].dtype == torch.half:
            self._judge(place, difference(narrow[0].detach(), wide[0].detach()))

    def _judge(self, place: Place, size: float) -> None:
        self._has_looked = True
        if self.audit is None or self._flaw or not _WARNED <= size <= 1.01:
            return
        if parameters := self.names_behind(running_node()):
            self._flaw = Flaw(
                model=self.audit.model,
                step=self.audit.step,
                place=place,
                summary=f"a gradient underflows in float16, which changes it by {percent(size)}",
                why="Float16 rounds everything below 3e-8 to 0, and the loss is not scaled.",
                fix="Use `torch.amp.GradScaler`, or bfloat16.",
                size=size,
                parameters=parameters,
            )

    def after_backward(self, step: MeasuredStep) -> None:
        """Only now is it known whether something scales the loss."""
        flaw, has_looked, self._flaw, self._has_looked = self._flaw, self._has_looked, None, False
        self._is_done |= bool(step.measured.loss_scale)
        if flaw is not None and not self._is_done:
            self._is_done = True
            self.report(flaw)
        elif has_looked and not self._is_done:
            self.passed()
