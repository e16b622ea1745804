"""Compiled code whose gradient does not fit its own loss, or is not that of eager mode.

The step is replayed both ways. Eager mode is the control: it shows how far rounding, and any
gradient that is odd on purpose, take a right step from the slopes of its loss.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit.deadline import Deadline, diagnosing
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Detector, Fault
from gradaudit.detectors.base.steps import can_replay_alone, step_behind_gradient
from gradaudit.detectors.wrong_gradient.check import KIND, Check, Flaw, percent
from gradaudit.detectors.wrong_gradient.sketches import difference, sketch
from gradaudit.diagnose.origins.step import Step
from gradaudit.diagnose.origins.trials import TrialFailed, micro_batches
from gradaudit.diagnose.replay.rerun import Finished
from gradaudit.hooks.captures import CAPTURES
from gradaudit.model.audited import AuditedModel, MeasuredStep
from gradaudit.sites import Place
from gradaudit.torch_internals.compiler import has_compiled

# The rounds in which a model is tested. In its first, code is still being compiled.
_ROUNDS = (2, 7)
_GROUPS = 3
# The weights are moved until the loss changes by these shares of itself.
_CHANGES = {False: (1e-3, 2e-3), True: (1e-2, 2e-2)}
_LEAST_ERROR, _NOISES = 0.03, 3


class _Run(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]
    # Compiled code draws other random numbers than eager code does.
    drew_numbers: bool


class CompiledCode(Check):
    name = "compiled"
    follows = (Detector.after_backward,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._deadline = Deadline(0)

    def is_wanted(self) -> bool:
        return False  # No deep audit sees into compiled code.

    def after_backward(self, step: MeasuredStep) -> Fault | None:
        model, options = step.model, self.context.options
        if not options.check or options.ignores(KIND) or model.rounds > _ROUNDS[-1]:
            self.rest(model)
        elif model.rounds in _ROUNDS and step.healthy and has_compiled():
            try:
                with diagnosing():
                    self._test(model)
            except TrialFailed as failure:
                self.not_run(str(failure))
        return None

    def _test(self, model: AuditedModel) -> None:
        if CAPTURES.any_so_far:
            raise TrialFailed("code with CUDA graphs cannot be run again")
        whole = step_behind_gradient(self.context, model, follows_a_fault=False)
        if isinstance(whole, str) or not can_replay_alone(whole.entries):
            raise TrialFailed("this rank cannot run the step again by itself")
        self._deadline = Deadline(5 * self.context.options.diagnose_seconds)
        step = dataclasses.replace((micro_batches(whole) or [whole])[-1], is_error=False)
        narrow = any(each.autocast for each in step.entries)
        narrow |= any(each.itemsize < 4 for each in model.all_parameters)
        compiled = self._run(step, eager=False)
        slopes = [self._slopes(step, compiled, names, False, narrow) for names in _groups(compiled)]
        sketches = {name: sketch(each) for name, each in compiled.gradients.items()}
        groups, loss = _groups(compiled), compiled.loss
        del compiled
        eager = self._run(step, eager=True)
        for names, (ratio, noise) in zip(groups, slopes, strict=True):
            if abs(ratio - 1) > _LEAST_ERROR + _NOISES * noise:
                control, its_noise = self._slopes(step, eager, names, True, narrow)
                if abs(ratio - 1) > _LEAST_ERROR + _NOISES * (abs(control - 1) + its_noise + noise):
                    why = f"Along it the loss falls {ratio:.2f} times as fast as it claims, and"
                    why += f" in eager mode {control:.2f} times."
                    self._report(model, step, names, abs(ratio - 1), "its own loss", why)
                    return
        if not eager.drew_numbers:
            self._compare(model, step, loss, sketches, eager, narrow)
        else:
            self.passed()

    def _compare(
        self,
        model: AuditedModel,
        step: Step,
        loss: float,
        sketches: dict[str, Tensor],
        eager: _Run,
        narrow: bool,
    ) -> None:
        """The noise is what one rounding error in each weight does to the eager gradient."""
        right = {name: sketch(each) for name, each in eager.gradients.items()}
        eager.gradients.clear()
        nudge = torch.finfo(torch.bfloat16).eps if narrow else 2**-10  # As TF32 has it.
        weights = {
            id(p): (x := model.backend.weight_of(p).detach())
            * (1 + nudge * torch.cos(1e4 * x.float()).sign().to(x))
            for p in model.all_parameters
            if p.requires_grad
        }
        nudged = {
            n: sketch(g) for n, g in self._run(step, eager=True, weights=weights).gradients.items()
        }
        least = 1e-3 * max(float(each.norm()) for each in right.values())
        errors = {
            name: error
            for name, each in right.items()
            if float(each.norm()) > least and name in nudged
            if (error := difference(sketches.get(name, each * 0), each)) > 0.1
            if error > 5 * difference(nudged[name], each)
        }
        if not errors:
            self.passed()
            return
        why = f"On the same batch the loss is {loss:.4g}, and in eager mode {eager.loss:.4g}."
        self._report(model, step, list(errors), max(errors.values()), "eager mode's", why)

    def _slopes(
        self, step: Step, run: _Run, names: Sequence[str], eager: bool, narrow: bool
    ) -> tuple[float, float]:
        """The loss's slope along these gradients over what they claim, and the noise of that."""
        parameters, ratios = step.model.network.parameters, []
        gradients = {name: run.gradients[name] for name in names if name in run.gradients}
        squares = sum(float(each.double().square().sum()) for each in gradients.values())
        size = math.hypot(*(float(parameters[name].detach().float().norm()) for name in gradients))
        if not squares:
            return 1.0, 0.0
        for change in _CHANGES[narrow]:
            length = min(change * abs(run.loss) / squares, 10 * change * size / squares**0.5)
            losses, claimed = [], 0.0
            for sign in (1, -1):
                weights = {}
                for name, gradient in gradients.items():
                    now = step.model.weight_of(parameters[name]).detach()
                    moved = weights[id(parameters[name])] = now + (sign * length * gradient).to(now)
                    claimed += sign * float(((moved.double() - now.double()) * gradient).sum())
                losses.append(self._run(step, eager=eager, weights=weights, only_loss=True).loss)
            ratios.append((losses[0] - losses[1]) / claimed if claimed else 1.0)
        return ratios[0], abs(ratios[0] - ratios[1])

    def _run(
        self,
        step: Step,
        *,
        eager: bool,
        weights: Mapping[int, Tensor] | None = None,
        only_loss: bool = False,
    ) -> _Run:
        losses, gradients = list[float](), dict[str, Tensor]()

        def note_loss(loss: Tensor) -> None:
            losses.append(float(loss.detach().sum()))
            if only_loss:
                raise Finished

        replay = step.replay(self._deadline, None, weights)
        replay.is_eager, replay.on_loss = eager, note_loss
        replay.watch_gradients(step.model, lambda _name, _gradient: None)
        replay.on_gradient = lambda name, gradient: gradients.update({name: gradient.to_dense()})
        replay.run()
        if replay.failure or not (losses and (only_loss or gradients)):
            raise TrialFailed(f"its replay stopped: {replay.failure or 'it gave no gradient'}")
        return _Run(sum(losses), gradients, replay.sandbox.has_drawn_numbers)

    def _report(
        self, model: AuditedModel, step: Step, names: list[str], size: float, what: str, why: str
    ) -> None:
        call = next(each for each in step.entries if each.models)
        self.report(
            Flaw(
                model=model,
                step=model.step,
                place=Place(call.stack),
                severity="error",
                summary=f"the compiled gradient is {percent(size)} off {what}",
                why=why,
                fix="Compile fewer modules until it is gone, look at the compiler's options that"
                " the script sets, and report it to PyTorch.",
                size=size,
                parameters=[name for name in model.network.parameters if name in names],
            )
        )


def _groups(run: _Run) -> list[list[str]]:
    """Neighbouring layers, in the order in which backward has reached them."""
    names = list(run.gradients)
    size = -(-len(names) // _GROUPS)
    return [names[start : start + size] for start in range(0, len(names), size)]
