"""A gradient norm or a loss that leaves the run's own spread. The auditor weighs the peers' too."""

import math
from dataclasses import dataclass, field

from torch.optim import Optimizer

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Backward, Detector, Fault
from gradaudit.detectors.base.divergence import explain_divergence
from gradaudit.detectors.base.token_bucket import TokenBucket
from gradaudit.detectors.gradient_spike.diagnosing import Diagnoser, Suspect
from gradaudit.detectors.gradient_spike.faint import Faint, FaintSpikes
from gradaudit.detectors.gradient_spike.ordinary import OrdinarySteps, code_path
from gradaudit.detectors.gradient_spike.recurrence import Recurrence, Spike
from gradaudit.detectors.gradient_spike.spread import WINDOW, Spread
from gradaudit.detectors.gradient_spike.updates import UpdateLog
from gradaudit.diagnose.origins.step import Spiked
from gradaudit.guard import guard
from gradaudit.model.audited import AuditedModel, MeasuredStep
from gradaudit.model.registry import AuditedOptimizer
from gradaudit.record.entries import BACKWARD, Entry, needed_for
from gradaudit.sites import frames, printable
from gradaudit_protos.v1.ingest_pb2 import ROLE_RECEIVED, Finding

# Ordinary steps are noted ever more rarely, down to this. A prime meets every task in turn.
_LONGEST_GAP = 61
# A task that recurs at random shows as one within so many steps.
_PROVISIONAL_STEPS = 200
# The settings of L-BFGS and its kin.
_LINE_SEARCH = {"line_search_fn", "line_search", "history_size"}


@dataclass(slots=True)
class _History:
    faint: FaintSpikes
    updates: UpdateLog
    spread: Spread = field(default_factory=Spread)
    ordinary: OrdinarySteps = field(default_factory=OrdinarySteps)
    recurrence: Recurrence = field(default_factory=Recurrence)
    allowance: TokenBucket = field(default_factory=lambda: TokenBucket(10, rounds_per_token=100))
    # The step under way, and its largest norm so far. With no wrapper it may have many backwards.
    step: int | None = None
    peak: float = 0.0
    spiked: bool = False
    size_factor: float = 1.0
    next_noted: int = 0
    finding: Finding | None = None
    # Neither a batch, an operation nor a changed setting explains that finding.
    may_have_diverged: bool = False
    # Those that may yet be taken back, oldest first.
    provisional: list[Finding] = field(default_factory=list)
    # After a replay has cleared a layer or the loss, they are left alone for ever longer.
    cleared: int = 0
    next_faint: int = 0


class GradientSpike(Detector):
    follows_at_rest = (Detector.after_backward, Detector.after_update)
    follows = (*follows_at_rest, Detector.gradients_cleared, Detector.before_backward)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._histories: dict[AuditedModel, _History] = {}
        self._diagnoser = Diagnoser(context)
        self._unexplained: list[Suspect] = []
        self._unpublished: list[Suspect] = []
        # A spike from lines that no ordinary step runs, and its model's count of updates then.
        self._unapplied: dict[AuditedModel, tuple[Finding, int]] = {}

    def after_backward(self, step: MeasuredStep) -> Fault | None:
        history, norm = self._histories.get(step.model) or self._begin(step.model), step.norm
        loss = max(step.measured.losses, default=0.0)
        if not step.healthy or not math.isfinite(norm):
            return None
        if step.number != history.step:
            if history.step is not None and not history.spiked:
                history.spread.add(history.peak)
            if history.recurrence.spikes and history.step is not None:
                if first := history.recurrence.new_level(history.step, history.peak):
                    self._take_back(first.finding, "The norm has stayed at this level, so it is")
            if history.provisional:
                self._confirm(history, before=step.number - _PROVISIONAL_STEPS)
            history.faint.end_step(ordinary=not history.spiked)
            history.step, history.peak, history.spiked = step.number, 0.0, False
            history.size_factor = 1.0
        history.peak = max(history.peak, norm)
        if history.spiked:
            return None
        raised = history.faint.note(step.measured, loss if math.isfinite(loss) else 0.0)
        whole = norm > history.spread.ceiling and history.spread.is_spike(norm)
        if whole and not _may_be_a_hard_batch(step, history):
            return self._judge(step, history)
        if (whole or raised) and (suspect := self._in_doubt(step, history, whole)):
            self._suspect(suspect)
            if self.context.reporter.rank.world_size == 1 or step.model.backend.borrows_weights:
                self._explain()  # No peer waits for the policy, or all wait as lenders.
            return Fault(True, False, suspect.finding) if history.spiked else None
        if step.model.round >= history.next_noted:
            history.next_noted = step.model.round + min(_LONGEST_GAP, 1 + step.model.rounds // 4)
            for entries in {code_path(each): each for each in self._backwards(step.model)}.values():
                history.ordinary.note(entries)
        return None

    def after_update(self, update: AuditedOptimizer) -> None:
        for model in update.models:
            if moves := (self._histories.get(model) or self._begin(model)).updates.moves:
                moves.note(model.updates.count)

    def gradients_cleared(self, model: AuditedModel) -> None:
        self._excuse_unapplied(model)
        self.rest(model)

    def before_backward(self, backward: Backward) -> None:
        """A late verdict may have come after the gradients were cleared."""
        for model in list(self._unapplied):
            if not model.network.gradients():
                self.gradients_cleared(model)

    def _excuse_unapplied(self, model: AuditedModel) -> None:
        """A backward for a saliency map or an attack has a gradient of any size, and no update."""
        finding, updates = self._unapplied.pop(model, (None, None))
        if updates == model.updates.count:
            self._take_back(finding, "No update has applied this gradient, so it is")

    def model_converted(self, model: AuditedModel) -> None:
        if (history := self._histories.get(model)) is not None:
            history.updates = UpdateLog(model)

    def model_removed(self, model: AuditedModel) -> None:
        if (history := self._histories.pop(model, None)) is not None:
            self._excuse_unapplied(model)
            self._confirm(history, before=math.inf)

    def _confirm(self, history: _History, before: float) -> None:
        while history.provisional and history.provisional[0].step < before:
            finding = history.provisional.pop(0)
            finding.provisional = False
            self.findings.publish(finding)

    def _begin(self, model: AuditedModel) -> _History:
        return self._histories.setdefault(
            model, _History(FaintSpikes(model.network), UpdateLog(model))
        )

    def _backwards(self, model: AuditedModel) -> list[list[Entry]]:
        """What led to each backward since the last reduction. Each may have lines of its own."""
        entries, first = self.context.record.entries, self.context.record.unreduced.get(model)
        recent = entries[-1:] if first is None else [e for e in entries if e.number >= first]
        return [needed_for(entries, [end]) for end in recent if end.kind == BACKWARD]

    def _latest_backward(self, model: AuditedModel) -> list[Entry]:
        return (self._backwards(model) or [[]])[-1]

    def _size_factor(self, model: AuditedModel, history: _History) -> float:
        factor = history.ordinary.size_factor(self._backwards(model))
        history.size_factor = max(history.size_factor, factor)
        return history.size_factor

    def _is_left_alone(self, step: MeasuredStep, history: _History) -> bool:
        ignored = self.context.options.ignores("gradient_spike") or _searches_a_line(step.model)
        return ignored or history.recurrence.level_has_moved(step.number)

    def _is_an_effect(self, step: MeasuredStep, history: _History) -> bool:
        """Of the update of a spike just before, unless that was dropped."""
        if history.finding is None or (last := history.finding.evidence).action == "skip":
            return False
        before = list(step.model.norms)[-2:] if last.HasField("divergence") else ()
        still_diverging = min(before, default=-1.0) >= last.norm > 0
        return still_diverging or history.recurrence.follows(step.number)

    def _judge(self, step: MeasuredStep, history: _History) -> Fault | None:
        entries, spread, model = self._latest_backward(step.model), history.spread, step.model
        size_factor = self._size_factor(model, history)
        if self._is_left_alone(step, history) or not spread.is_spike(step.norm / size_factor):
            return None
        history.spiked, spiked, last = True, Spiked(step.norm, spread.level()), history.finding
        if self._is_an_effect(step, history) or not history.allowance.take(model.round):
            if last is not None:
                if history.may_have_diverged:
                    history.may_have_diverged = not explain_divergence(last, model)
                self.findings.count_again(last, model)
            history.recurrence.spikes.append(Spike(step.number, spiked, last))
            return Fault(True, False, last)
        finding = history.finding = self._new_finding(step, spiked)
        history.may_have_diverged = False
        if (faint := history.faint.furthest(size_factor)) and faint.spiked.parameters:
            finding.evidence.notes.append(printable(f"Of the layers, {_summary(faint.spiked)}."))
        usual_lines = history.ordinary.knows(entries)
        usual_lines = usual_lines and not history.ordinary.has_other_settings(entries)
        own_path = None if usual_lines else code_path(entries)
        history.recurrence.spikes.append(Spike(step.number, spiked, finding, own_path))
        if own_path and model.updates.count:
            self._unapplied[model] = finding, model.updates.count
            self.wake(model)
        self._suspect(Suspect(model, finding, spiked))
        if model.backend.borrows_weights:
            self._explain()
        return Fault(True, False, finding)

    def _in_doubt(self, step: MeasuredStep, history: _History, whole: bool) -> Suspect | None:
        """It is a spike only if a replay bears it out."""
        if step.number < history.next_faint or not (whole or history.faint.furthest(1.0)):
            return None
        entries, spread = self._latest_backward(step.model), history.spread
        # Other lines compute another loss, which the layers' spread says nothing about.
        if not history.ordinary.knows(entries) or spread.is_a_task(step.norm):
            return None
        if self._is_left_alone(step, history) or self._is_an_effect(step, history):
            return None
        size_factor = self._size_factor(step.model, history)
        whole &= spread.is_spike(step.norm / size_factor)
        faint = Faint(Spiked(step.norm, spread.level()), False) if whole else None
        faint = faint or history.faint.furthest(size_factor)
        if faint is None or not history.allowance.take(step.model.round):
            return None
        spiked, finding = faint.spiked, self._new_finding(step, faint.spiked)
        if not whole:
            note = f"It is {spiked.value:.3g}, and usually {spiked.usual:.3g}."
            finding.evidence.notes.append(f"{note} The whole model's norm does not stand out.")
        hard = not faint.beyond_doubt and _may_be_a_hard_batch(step, history)
        return Suspect(step.model, finding, *faint, hard)

    def _new_finding(self, step: MeasuredStep, spiked: Spiked) -> Finding:
        finding = self.findings.new("gradient_spike", step.model, step.number)
        finding.summary, finding.evidence.action = printable(_summary(spiked)), "report"
        finding.provisional = True
        if spiked.is_whole:
            finding.evidence.norm, finding.evidence.usual_norm = spiked.value, spiked.usual
        if step.model.backend.values_cross_ranks:  # Until its own replay shows otherwise.
            finding.role = ROLE_RECEIVED
        return finding

    def _explain(self) -> None:
        while self._unexplained:
            suspect = self._unexplained.pop(0)
            history, finding = self._histories[suspect.model], suspect.finding
            stands = guard(self._diagnoser.explain, suspect, history.ordinary, history.updates)
            if suspect.spiked.is_whole and suspect.beyond_doubt:
                self._unpublished.append(suspect)
            elif stands:
                history.spiked, history.finding = True, finding
                history.recurrence.spikes.append(Spike(finding.step, suspect.spiked, finding))
                self._unpublished.append(suspect)
            else:
                history.next_faint = finding.step + 1 + WINDOW * history.cleared
                history.cleared += 1
            if finding is history.finding:
                grew = finding.cause.phase == "optimizer" and not history.updates.changed_setting()
                unexplained = grew or not finding.cause.ByteSize()
                history.may_have_diverged = unexplained and not explain_divergence(
                    finding, suspect.model
                )

    def _suspect(self, suspect: Suspect) -> None:
        self._unexplained.append(suspect)
        self.set_busy(True)

    def verdicts_given(self) -> None:
        """Explain and publish only now, so that no peer has had to wait for the policy."""
        self.set_busy(False)
        self._explain()
        while self._unpublished:
            suspect = self._unpublished.pop(0)
            history = self._histories[suspect.model]
            for spike in history.recurrence.task():
                if spike.spiked.is_whole:
                    history.spread.allow(spike.spiked.value)
                else:
                    history.faint.allow(spike.spiked)
                self._take_back(spike.finding, "Steps like it recur, so they are")
            finding = suspect.finding
            may_go = Spike(finding.step, suspect.spiked, finding).may_be_a_task()
            may_go |= any(each is finding for each, _ in self._unapplied.values())
            finding.provisional = may_go and finding.evidence.action != "skip"
            history.provisional += [finding] * finding.provisional
            self.findings.publish(finding)

    def _take_back(self, finding: Finding | None, reason: str) -> None:
        if finding and finding.severity != "info" and finding.evidence.action != "skip":
            finding.severity = "info"
            finding.evidence.notes.append(f"{reason} taken to be by design.")
            self.findings.publish(finding)


def _searches_a_line(model: AuditedModel) -> bool:
    """L-BFGS tries points that it then discards, or overshoots and corrects that within a step."""
    last = model.updates.last
    latest = last.optimizer() if last else None
    searching = (each for each in model.counter.optimizers if _LINE_SEARCH & each.defaults.keys())
    # The first steps of one that takes over are made before it has updated the model.
    return any(each is latest or _is_running(each) for each in searching)


def _is_running(optimizer: Optimizer) -> bool:
    steps = (frame for frame in frames() if frame.f_code.co_name == "step")
    return any(frame.f_locals.get("self") is optimizer for frame in steps)


def _may_be_a_hard_batch(step: MeasuredStep, history: _History) -> bool:
    """In a run that has converged, one that brings back the loss and the norm that it once had."""
    if step.model.backend.values_cross_ranks or not history.spread.norms:
        return False
    return history.faint.loss_has_converged() and history.spread.has_converged_from(step.norm)


def _summary(spiked: Spiked) -> str:
    return f"{spiked.what} is {spiked.value / spiked.usual:,.0f} times its recent median"
