"""Parameters that get gradients, are meant to train, and do not move."""

import functools
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass, field

from torch import Tensor
from torch.optim import Optimizer

from gradaudit import sites
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Detector
from gradaudit.detectors.base.findings import name_parameters, set_place
from gradaudit.detectors.stuck_parameter import left_out, rounding
from gradaudit.detectors.stuck_parameter.suspects import Suspects
from gradaudit.hooks import built
from gradaudit.model.audited import AuditedModel
from gradaudit.model.registry import AuditedOptimizer
from gradaudit.sites import Place

KIND = "stuck_parameter"
_LONGEST_PAUSE = 512


@dataclass(eq=False, slots=True)
class _Watch:
    """One optimizer, which is looked at ever more rarely while nothing is amiss."""

    optimizer: AuditedOptimizer
    updates: int = 0
    next_look: int = 0
    pause: int = 1
    looked: bool = False
    # New parameters call for a look at once, but ever less so where a script keeps making them.
    built: int = -1
    prompts: int = 0
    next_prompt: int = left_out.UPDATES
    left_out: dict[AuditedModel, Suspects] = field(default_factory=dict)
    # What was frozen and left out once training had got under way.
    frozen: dict[AuditedModel, dict[str, Tensor]] = field(default_factory=dict)
    # Only those that have not moved since the optimizer's first update are ever suspected.
    rounded: dict[AuditedModel, Suspects] = field(default_factory=dict)
    rates: rounding.Rates = field(default_factory=rounding.Rates)


class StuckParameter(Detector):
    follows = (Detector.before_update,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._watches: weakref.WeakKeyDictionary[Optimizer, _Watch] = weakref.WeakKeyDictionary()
        # The watches with a verdict to give at a model's end, by when the optimizer may be gone.
        self._open: dict[AuditedModel, deque[_Watch]] = defaultdict(lambda: deque(maxlen=8))
        self._optimizers = 0
        self._resting: set[AuditedModel] = set()

    def before_update(self, update: AuditedOptimizer) -> None:
        if (watch := self._watches.get(update.optimizer)) is None:
            # A script may build an optimizer for each sample, and such a one is not worth a look.
            self._optimizers += 1
            first = 0 if self._optimizers <= 16 else left_out.UPDATES
            watch = self._watches[update.optimizer] = _Watch(
                update, next_look=first, built=built.latest
            )
        watch.updates = update.count
        if built.latest != watch.built and watch.updates >= watch.next_prompt:
            watch.built, watch.prompts = built.latest, watch.prompts + 1
            watch.next_prompt = watch.updates + watch.prompts**2
            if watch.updates < watch.next_look and not self.context.options.ignores(KIND):
                self._look_for_left_out(update, watch)
                watch.next_look = min(watch.next_look, watch.updates + watch.pause)
        if watch.updates >= watch.next_look:
            if not self.context.options.ignores(KIND):
                if watch.updates == left_out.UPDATES:
                    watch.frozen = left_out.frozen(update.models)
                self._look_for_rounding(update, watch)
                self._look_for_left_out(update, watch)
            watch.next_look = watch.updates + watch.pause
            watch.pause = min(2 * watch.pause, _LONGEST_PAUSE)
        watch.updates += 1
        # The model of an optimizer that holds the wrong one has no rounds, so it would never wake.
        if built.latest == watch.built and not watch.left_out:
            self._rest_until_due(update, watch)

    def _rest_until_due(self, update: AuditedOptimizer, watch: _Watch) -> None:
        """An optimizer steps once in a round at most. Several may share a model."""
        for model in update.models:
            if len(model.counter.optimizers) == 1:
                self.rest(model, watch.next_look - watch.updates)
                self._resting.add(model)

    def parameter_built(self) -> None:
        while self._resting:
            self.wake(self._resting.pop())

    def model_removed(self, model: AuditedModel) -> None:
        self._resting.discard(model)
        for watch in list(self._watches.values()):
            watch.left_out.pop(model, None)
            watch.frozen.pop(model, None)
            if watch not in self._open[model]:
                watch.rounded.pop(model, None)
        for watch in self._open.pop(model, ()):
            suspects = watch.rounded.pop(model, None)
            updates = watch.optimizer.count
            if suspects and suspects.due and updates >= rounding.UPDATES_OF_A_SHORT_RUN:
                self._read(suspects, updates, verdict=True)

    def _look_for_left_out(self, update: AuditedOptimizer, watch: _Watch) -> None:
        optimizer, known, watch.left_out = update.optimizer, watch.left_out, {}
        found = left_out.find(optimizer, self.context.models, model_changed=watch.prompts > 0)
        for model, parameters, reason in list(found) or left_out.unfrozen(watch.frozen):
            if (suspects := known.get(model)) is None:
                suspects = Suspects(model, parameters, reason, _line(optimizer), watch.updates)
                watch.pause = 1 if watch.updates > left_out.UPDATES else watch.pause
            suspects.keep(parameters)
            watch.left_out[model] = suspects
            suspects.due = {name: suspects.gradient_size(name) for name in suspects.parameters}
            self._read(suspects, watch.updates, watch.updates - suspects.since >= left_out.UPDATES)

    def _look_for_rounding(self, update: AuditedOptimizer, watch: _Watch) -> None:
        optimizer = update.optimizer
        for model, parameters in () if watch.looked else update.shares:
            if narrow := rounding.candidates(optimizer, model, parameters):
                reason, line = rounding.reason(next(iter(narrow.values()))), _line(optimizer)
                watch.rounded[model] = Suspects(model, narrow, reason, line, watch.updates)
                self._open[model].append(watch)
        watch.looked = True
        if watched := [each for each in watch.rounded.values() if each.parameters]:
            settled = watch.rates.settled_groups(optimizer)
            for suspects in watched:
                suspects.due = rounding.lost_updates(suspects, settled)
                self._read(suspects, watch.updates, watch.updates >= rounding.UPDATES)

    def _read(self, suspects: Suspects, updates: int, verdict: bool) -> None:
        then = functools.partial(self._report, suspects, updates) if verdict else None
        suspects.check(self.guarded, then)

    def _report(self, suspects: Suspects, updates: int, stuck: list[str]) -> None:
        names = [each for each in stuck if not self.context.options.ignores(KIND, each)]
        if not names:
            return
        suspects.keep({})
        place = (suspects.line, id(suspects.model.network.named_tensors().get(names[0])))
        if (finding := self.findings.once(KIND, suspects.model, place)) is None:
            return
        suspects.born.stamp(finding)
        set_place(finding, Place((suspects.line,) if suspects.line else ()))
        finding.cause.tensor = sites.printable(names[0])
        name_parameters(finding, names)
        who = f"{names[0]} gets gradients and never moves"
        if len(names) > 1:
            who = f"{names[0]} and {len(names) - 1} more get gradients and never move"
        summary, finding.evidence.why, finding.evidence.fix = suspects.reason
        finding.summary = sites.printable(f"{who}: {summary}")
        finding.evidence.notes.append(f"No value changed in {updates - suspects.since} updates.")
        self.findings.publish(finding)


def _line(optimizer: Optimizer) -> sites.Line | None:
    """The line that built it, or its `step()` if it is older than the agent."""
    return built.of(optimizer).line or sites.user_line(sites.current_stack())
