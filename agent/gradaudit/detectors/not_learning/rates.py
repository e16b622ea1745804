"""A learning rate that is 0, or as good as 0, in all of an optimizer's groups."""

import math
from collections.abc import Iterable
from itertools import takewhile

from torch.optim import Optimizer

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.not_learning.spans import SUSTAINED, Reason, Span, another_model_learns
from gradaudit.hooks import built, schedulers
from gradaudit.model.audited import AuditedModel
from gradaudit.model.registry import AuditedOptimizer
from gradaudit.model.updates import rate_as_number
from gradaudit.sites import Place

# A rate is as good as 0 below this, and below this share of the highest or the planned one.
_SMALL, _SHARE = 1e-5, 1e-4
# A planned rate counts up to this. One of 1 is only a factor, as in the Transformer's schedule.
_PLANNED = 1e-3
# A rate that merely fades has fallen early if that took at most so many updates.
_EARLY = 1000
# No schedule that is meant goes down to this share.
_NOTHING = 1e-8
# A gradient that has fallen to this share of its largest leaves nothing to learn.
_CONVERGED = 0.01


class Rate:
    """One optimizer's."""

    def __init__(self, context: Context, model: AuditedModel) -> None:
        self._context, self._model = context, model
        self._highest = 0.0
        self._latest = math.inf
        self.span: Span | None = None
        # The optimizer's updates before the span, and those of it and its scheduler when it showed.
        self._before = self._updates_then = self._steps_then = 0
        self._converged = False

    def after_update(self, update: AuditedOptimizer) -> None:
        last = self._model.updates.last
        rate, before = _largest(last.rates if last else ()), self._latest
        self._latest = rate
        if rate > min(_SMALL, _SHARE * max(self._highest, _PLANNED)) and self.span is None:
            self._highest = max(self._highest, rate if rate < math.inf else 0.0)
            return
        optimizer = update.optimizer
        self._latest = rate = _largest(group.get("lr") for group in optimizer.param_groups)
        if rate > before or not self._is_idle(rate, optimizer):
            if self.span is not None:
                self.span.end()
            self.span = None
        else:
            self._extend(self.span or self._begin(update), update, rate)
        self._highest = max(self._highest, rate if rate < math.inf else 0.0)

    def _is_idle(self, rate: float, optimizer: Optimizer) -> bool:
        if rate > _SMALL:
            return False
        planned = rate_as_number(optimizer.param_groups[0].get("initial_lr")) or 0.0
        return rate <= _SHARE * max(self._highest, min(planned, _PLANNED))

    def _begin(self, update: AuditedOptimizer) -> Span:
        model, optimizer = self._model, update.optimizer
        own = (each for each in reversed(model.updates.recent()) if each.optimizer() is optimizer)
        idle = list(takewhile(lambda each: self._is_idle(_largest(each.rates), optimizer), own))
        self._before, self._updates_then = update.count - len(idle), update.count
        schedulers.count_steps()
        self._steps_then = schedulers.of(optimizer).steps
        norms = [norm for _, norm in model.course]
        self._converged = bool(norms) and norms[-1] < _CONVERGED * max(norms)
        step = idle[-1].step if idle else model.measured_step
        self.span = Span(self._context, model, step, from_the_start=not self._before)
        return self.span

    def _extend(self, span: Span, update: AuditedOptimizer, rate: float) -> None:
        span.length = update.count - self._before
        if span.finding is None:
            span.reason = self._reason(update, rate)
        # The longer a run has been, the longer the end of its schedule may be.
        if span.length >= max(SUSTAINED, self._before // (2 if rate else 10)):
            span.report()

    def _reason(self, update: AuditedOptimizer, rate: float) -> Reason | None:
        optimizer, context = update.optimizer, self._context
        scheduler, line = schedulers.of(optimizer), built.of(optimizer).line
        steps, updates = scheduler.steps - self._steps_then, update.count - self._updates_then
        waits = another_model_learns(context, self._model)
        if self._before:
            in_each = 2 * steps > updates
            meant = self._before > _EARLY or not (in_each or rate < _NOTHING * self._highest)
            if rate and (meant or self._converged):
                return None
            fell = f"from {self._highest:.3g} to {rate:.3g} after {self._before:,} updates"
            summary = f"the learning rate fell {fell}, and stays there"
            if not in_each:
                why = "Updates at that rate leave the weights as they are."
                fix = "Check the schedule's length and its floor."
                return Reason(summary, why, fix, Place(scheduler.stepped), may_be_meant=waits)
            why = "The scheduler is stepped on every batch, and has run out while training goes on."
            fix = (
                "If the schedule counts epochs, step it once in each epoch. Otherwise give it the"
                " number of updates that the run makes."
            )
            return Reason(summary, why, fix, Place(scheduler.stepped))
        summary = f"the learning rate has been {rate:.3g} since the first update"
        if scheduler.built and not steps:
            why = "This scheduler set it when it was built, and has not been stepped since."
            fix = "Call the scheduler's `step()` after each `step()` of the optimizer."
            return Reason(summary, why, fix, Place(scheduler.built))
        why = "Updates at that rate leave the weights as they are."
        if scheduler.built:
            fix = "Check the function that gives the schedule, and the length of its warm-up."
            return Reason(summary, why, fix, Place(scheduler.built), may_be_meant=waits)
        fix = "Check the optimizer's `lr`, and any code that sets it for a warm-up."
        return Reason(summary, why, fix, Place((line,) if line else ()), may_be_meant=waits)


def _largest(rates: Iterable[object]) -> float:
    """Infinite if one of them is unknown."""
    numbers = list(map(rate_as_number, rates))
    return math.inf if None in numbers or not numbers else max(map(abs, numbers))  # type: ignore[arg-type]
