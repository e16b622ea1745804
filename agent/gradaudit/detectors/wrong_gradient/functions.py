"""Custom Functions and operators whose backward is not the derivative of their forward."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.deep import Audit, Operation, WholeCall
from gradaudit.detectors.base.detector import Backward
from gradaudit.detectors.wrong_gradient.calls import KeptCall, copy_of
from gradaudit.detectors.wrong_gradient.check import Check, Flaw, percent
from gradaudit.detectors.wrong_gradient.sketches import difference, sketch
from gradaudit.detectors.wrong_gradient.slopes import Probe, Slopes
from gradaudit.hooks.route import handle
from gradaudit.measure.measurement import MAIN_GRAD
from gradaudit.record.held_values import is_plain
from gradaudit.sites import Place
from gradaudit.tensors import graph, nested
from gradaudit.tensors.values import is_finite
from gradaudit.torch_internals.collectives import collectives_in_all_groups
from gradaudit.torch_internals.engine import is_custom, running_node
from gradaudit.torch_internals.tensors import node_of

# Each place is tested in so many steps.
_TESTS = 2
# A step keeps copies of this share of the weights' size, or of so many bytes if that is more.
_KEPT_SHARE, _KEPT_BYTES = 1 / 8, 16 << 20
_LEAST_ERROR, _NOISES, _MOST_NOISE = 0.04, 3, 0.1
# Their Functions may gather weights or count calls, and must not be called again.
_FRAMEWORKS = ("torch.", "deepspeed.runtime.")
_ESTIMATORS = re.compile(r"STE|Ste\b|Straight|Surrogate|Revers|PassThrough|FakeQuant|Approx")


@dataclass(eq=False)
class _Call:
    name: str
    audit: Audit
    place: Place
    kept: KeptCall
    collectives: int
    # Of each output in the step.
    results: list[Tensor] = field(default_factory=list)
    upstream: list[Tensor | None] = field(default_factory=list)


class CustomFunctions(Check):
    name = "functions"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tests: Counter[Any] = Counter()
        self._in_this_step: set[Any] = set()
        self._bytes = self._allowance = 0
        self._open: list[_Call | None] = []
        self._operator: _Call | None = None
        self._roots: list[Tensor] = []

    def is_wanted(self) -> bool:
        return self.context.options.check and super().is_wanted()

    def audit_began(self, audit: Audit) -> None:
        super().audit_began(audit)
        if self.audit is not None:
            weights = sum(each.numel() * each.itemsize for each in audit.model.all_parameters)
            self._allowance = max(_KEPT_BYTES, int(weights * _KEPT_SHARE))

    def before_exit(self) -> None:
        if untested := sum(not count for count in self._tests.values()):
            self.not_run(f"{untested} calls were too large to test within these --steps")

    def audit_ended(self) -> None:
        super().audit_ended()
        self._in_this_step, self._bytes, self._open, self._roots = set(), 0, [], []

    # Forward

    def whole_call_began(self, call: WholeCall) -> None:
        if call.is_function:
            ours = not call.owner.__module__.startswith(_FRAMEWORKS)
            self._open.append(
                self._keep(call.owner.__name__, call.owner.apply, call) if ours else None
            )

    def whole_call_ended(self, call: WholeCall, outputs: list[Tensor]) -> None:
        if call.is_function and self._open and (kept := self._open.pop()):
            self._watch(kept, outputs)

    def before_operation(self, operation: Operation) -> None:
        """One that `torch.library` has registered."""
        namespace = getattr(operation.function, "namespace", "aten")
        self._operator = None
        if namespace not in ("aten", "prims", "profiler") and "c10d" not in namespace:
            name = f"{namespace}::{operation.name.removesuffix('.default')}"
            self._operator = self._keep(name, operation.function, operation)

    def after_operation(self, operation: Operation, outputs: list[Tensor], result: Any) -> None:
        if (call := self._operator) is not None:
            self._operator = None
            self._watch(call, outputs)

    def _keep(self, name: str, function: Any, call: WholeCall | Operation) -> _Call | None:
        audit, tensors = self.audit, nested.find((call.args, call.kwargs))
        if audit is None or (isinstance(call, WholeCall) and call.is_checkpoint):
            return None
        in_a_checkpoint = self._open[:1] == [None] and not torch.is_grad_enabled()
        if not (in_a_checkpoint or (torch.is_grad_enabled() and _any_learns(tensors))):
            return None
        if not all(map(is_plain, tensors)):
            self.not_run(f"{name} takes tensors of a subclass")
            return None
        place = audit.place()
        key, size = (name, place.stack[:1], place.module), sum(each.nbytes for each in tensors)
        if self._tests[key] >= _TESTS or key in self._in_this_step:
            return None
        is_new = not any(count and each[:2] == key[:2] for each, count in self._tests.items())
        if self._bytes and self._bytes + size > self._allowance and not is_new:
            self._tests[key] += 0
            self.context.audit_soon(audit.model)
            return None
        self._tests[key] += 1
        self._in_this_step.add(key)
        self._bytes += size
        kept = KeptCall(function, call.args, call.kwargs)
        for number, at in enumerate(kept.places):  # A kernel adds to that by itself.
            kept.learns[number] &= not hasattr(call.args[at], MAIN_GRAD)
        return _Call(name, audit, place, kept, _count_collectives())

    def _watch(self, call: _Call, outputs: list[Tensor]) -> None:
        if _count_collectives() > call.collectives:
            self.not_run(f"{call.name} talks to other ranks")
            return
        call.results = [sketch(each) for each in outputs]
        node = next(filter(None, map(node_of, outputs)), None)
        if node is not None and is_custom(node):
            hook = functools.partial(handle, self.guarded)
            node.register_prehook(functools.partial(hook, self._before_backward_of, call))
            node.register_hook(functools.partial(hook, self._after_backward_of, call))
        elif node is None and outputs and not torch.is_grad_enabled():
            # A reentrant checkpoint will run it again unseen, so any upstream gradient must do.
            generator = torch.Generator().manual_seed(0)
            call.upstream = [
                torch.randn(y.shape, generator=generator).to(y) if y.is_floating_point() else None
                for y in outputs
            ]
            self._test(call, None)

    # Backward

    def before_backward(self, backward: Backward) -> None:
        self._roots = backward.roots if self._in_this_step else []

    def backward_ended(self, backward: Backward) -> None:
        self._roots = []

    def _before_backward_of(self, call: _Call, received: Sequence[Tensor | None]) -> None:
        call.upstream = [
            None if each is None else copy_of(each.detach(), each.dtype) for each in received
        ]
        call.collectives = _count_collectives()

    def _after_backward_of(self, call: _Call, produced: Sequence[Tensor | None], _: Any) -> None:
        if _count_collectives() > call.collectives:
            self.not_run(f"{call.name} talks to other ranks")
        elif call.results and all(is_finite(u) for u in call.upstream if u is not None):
            self._test(call, call.kept.of_inputs(produced))
        call.results, call.upstream = [], []

    # The test

    def _test(self, call: _Call, claimed: list[Tensor | None] | None) -> None:
        if len(call.upstream) != len(call.results) or not call.kept.places:
            return
        if (probe := self._probe(call)) is None:
            self.not_run(f"{call.name} does not give the same result when it is called again")
            return
        try:
            self._compare(call, probe, claimed)
        except Exception as error:  # The user's code has run.
            self.not_run(f"{call.name} raised {type(error).__name__} when it was called again")

    def _probe(self, call: _Call) -> Probe | None:
        """In the widest dtype that it accepts."""
        for dtype in (torch.float64, torch.float32, None):
            try:
                probe = Probe(call.kept.forward, call.kept.inputs, dtype, call.upstream)
                pairs = zip(map(sketch, probe.outputs), call.results, strict=True)
                if not any(difference(again, first) > 0.1 for again, first in pairs):
                    return probe
            except Exception:  # The user's code has run.
                continue
        return None

    def _compare(self, call: _Call, probe: Probe, claimed: list[Tensor | None] | None) -> None:
        learns = call.kept.learns
        if claimed is None:
            claimed = call.kept.gradients(call.kept.inputs, call.upstream)
            learns = [each is not None for each in claimed]
        found: dict[int, Slopes | None] = {}
        for at, (x, gradient) in enumerate(zip(probe.inputs, claimed, strict=True)):
            if learns[at] and x.numel() and (gradient is None or is_finite(gradient)):
                found[at] = probe.slopes(
                    at, x.new_zeros(()).expand_as(x) if gradient is None else gradient
                )
        wrong = {at: each for at, each in found.items() if each is None or _is_wrong(each)}
        if wrong and (meant := _why_meant(call, probe, found)):
            summary = f"{call.name} has a gradient of its own, as {meant} has"
            self._report(call, "info", summary, "It is taken to be meant.", None)
        elif worst := self._confirmed(call, claimed, wrong):
            self._report_wrong(call, *worst, found)
        elif any(each and each.noise > _MOST_NOISE for each in found.values()):
            self.not_run(f"the slopes of {call.name} are too noisy to measure")
        elif found:
            self.passed()

    def _confirmed(
        self, call: _Call, claimed: list[Tensor | None], wrong: dict[int, Any]
    ) -> tuple[int, Slopes] | None:
        """The worst input, unless rounding in the step's own dtype accounts for its error."""
        native = call.kept.inputs
        for at, slopes in sorted(wrong.items(), key=lambda each: -each[1].error):
            gradient = claimed[at]
            if gradient is None or (native[at].itemsize > 2 and not call.kept.autocast):
                return at, slopes
            nudged = [each * (1 + torch.finfo(torch.bfloat16).eps) for each in native]
            first, second = (
                call.kept.gradients(each, call.upstream)[at] for each in (native, nudged)
            )
            if (
                first is None
                or second is None
                or slopes.error > _NOISES * difference(second, first)
            ):
                return at, slopes
        return None

    def _report_wrong(
        self, call: _Call, at: int, slopes: Slopes, found: dict[int, Slopes | None]
    ) -> None:
        which = f"argument {call.kept.places[at] + 1}"
        is_a_factor = slopes.residual < max(_LEAST_ERROR / 2, slopes.noise)
        why = f"Its gradient for {which} differs from the slopes of its own forward."
        if is_a_factor:
            why = f"Its gradient for {which} is {slopes.factor:.3g} times the slope of its forward."
        alike = all(x and abs(x.factor / (slopes.factor or 1) - 1) < 0.02 for x in found.values())
        if is_a_factor and alike and slopes.factor > 0 and self._is_the_only_way():
            summary = f"{call.name} scales the whole gradient by {slopes.factor:.3g}"
            self._report(call, "info", summary, "That is only a change of rate.", slopes.error)
            return
        size = abs(slopes.factor - 1) if is_a_factor else slopes.error
        summary = f"the backward of {call.name} is {percent(size)} off its forward's derivative"
        self._report(call, "error", summary, why, size)

    def _is_the_only_way(self) -> bool:
        """Whether every parameter's gradient passes through the running node."""
        node = running_node()
        around = graph.nodes_behind(self._roots, lambda each: each is not node)
        return bool(self._roots) and node is not None and not self.names_of(graph.leaves_of(around))

    def _report(
        self, call: _Call, severity: str, summary: str, why: str, size: float | None
    ) -> None:
        fix = "Compare it with autograd's, as `torch.autograd.gradcheck` does, for an upstream"
        fix += " gradient that is neither uniform nor contiguous."
        self.report(
            Flaw(
                model=call.audit.model,
                step=call.audit.step,
                place=call.place,
                severity=severity,
                summary=summary,
                why=why,
                fix=fix * (severity != "info"),
                size=size,
                op=call.name,
                parameters=self.names_behind(running_node()),
            )
        )


def _is_wrong(slopes: Slopes) -> bool:
    return slopes.error > max(_LEAST_ERROR, _NOISES * slopes.noise)


def _why_meant(call: _Call, probe: Probe, found: dict[int, Slopes | None]) -> str:
    for at, slopes in found.items():
        x = probe.inputs[at]
        for y in (each for each in probe.outputs if each.numel() == x.numel()):
            changed = y.reshape(x.shape)[y.reshape(x.shape) != x]
            if not changed.numel():
                return "a reversal or a scaling of the gradient"
            # ReLU has the same shape, and to forget its mask is a common mistake.
            if changed.unique().numel() <= 2 and changed.all() and changed.numel() < x.numel():
                return "a clamp that lets the gradient pass"
        if slopes is None or probe.has_jumps(at):
            return "a straight-through estimator"
    return "an estimator" * bool(_ESTIMATORS.search(call.name))


def _any_learns(tensors: list[Tensor]) -> bool:
    return any(each.requires_grad for each in tensors)


def _count_collectives() -> int:
    return collectives_in_all_groups() if torch.distributed.is_available() else 0
