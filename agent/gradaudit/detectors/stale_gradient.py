"""Updates that apply a gradient again, because nothing cleared it after the update before."""

import functools
import struct
from dataclasses import dataclass, field

from torch import Tensor

from gradaudit import sites
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Backward, Detector
from gradaudit.detectors.base.findings import name_parameters, set_place
from gradaudit.detectors.base.moments import Moment
from gradaudit.measure.transfer import gather
from gradaudit.model.audited import AuditedModel
from gradaudit.model.registry import AuditedOptimizer
from gradaudit.sites import Place, Stack
from gradaudit.tensors.values import real_values
from gradaudit.torch_internals.tensors import foreach_norm, local_part, version_of

KIND = "stale_gradient"
_FULL_LOOK_EVERY = 512
# After so many backwards with no update, the optimizer is taken to be out of use.
_MAX_BACKWARDS = 128


@dataclass(slots=True)
class _Habit:
    """After a few updates all of an optimizer's gradients are followed. After the others, one."""

    # The updates that it is taken to have had before its first.
    head_start: int
    # None once it has raised a suspicion: a script that clears through `.data` would at each step.
    sentinel: Tensor | None = None


@dataclass(slots=True)
class _Applied:
    """Gradients that an update has applied, and that have not been seen to go."""

    optimizer: AuditedOptimizer
    # Each parameter, with the id and the version of its gradient. Holding that would cost memory.
    stamps: list[tuple[Tensor, int, int]]
    # Their norms as the update left them, if no forward has begun since.
    as_left: dict[int, Tensor] | None = None
    # Their norms before and after each backward. Only a zero shows a `.data.zero_()`.
    norms: list[dict[int, Tensor]] = field(default_factory=list)

    def drop_cleared(self) -> bool:
        """Return whether any is left. After a backward, a write may be mere clipping."""
        self.stamps = [
            (each, identity, version)
            for each, identity, version in self.stamps
            if (gradient := each.grad) is not None
            and id(gradient) == identity
            and (self.norms or version_of(gradient) == version)
        ]
        return bool(self.stamps)

    def restamp(self) -> None:
        self.stamps = _stamps([each for each, _, _ in self.stamps])


class StaleGradient(Detector):
    follows = (Detector.after_update, Detector.before_backward)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._applied: dict[AuditedOptimizer, _Applied] = {}
        # For the other optimizers that have just stepped: the stamp of the one that is followed.
        self._sentinels: dict[AuditedOptimizer, tuple[Tensor, int, int]] = {}
        self._optimizers = 0

    def after_update(self, update: AuditedOptimizer) -> None:
        if (habit := update.notes.get(KIND)) is None:
            # A script may build an optimizer for each sample.
            self._optimizers += 1
            habit = update.notes[KIND] = _Habit(head_start=0 if self._optimizers <= 16 else 5)
        count = update.count - 1 + habit.head_start
        if count.bit_count() <= 1 or count % _FULL_LOOK_EVERY == 0:
            if not self.context.options.ignores(KIND) and (stamps := _all_stamps(update)):
                habit.sentinel = stamps[-1][0]
                self._applied[update] = _Applied(update, stamps, _norms(stamps))
                self.set_busy(True)
        elif (one := habit.sentinel) is not None and (gradient := one.grad) is not None:
            self._sentinels[update] = (one, id(gradient), version_of(gradient))

    def before_forward(self, model: AuditedModel) -> None:
        for applied in self._applied.values():
            applied.as_left = None
            if not applied.drop_cleared():
                self._applied = {key: each for key, each in self._applied.items() if each.stamps}

    def after_forward(self, model: AuditedModel) -> None:
        """DDP moves the gradients to new tensors when it rebuilds its buckets."""
        for applied in self._applied.values():
            applied.restamp()

    def before_backward(self, backward: Backward) -> None:
        while self._sentinels:
            update, (one, identity, version) = self._sentinels.popitem()
            if one.grad is not None and (id(one.grad), version_of(one.grad)) == (identity, version):
                self._applied[update] = _Applied(update, _all_stamps(update))
                self.set_busy(True)
        if not self._applied:
            return
        for update, applied in list(self._applied.items()):
            if self._remain(applied) and len(applied.norms) < 2 * _MAX_BACKWARDS:
                applied.norms += [_norms(applied.stamps)] * 2
            else:
                del self._applied[update]

    def backward_ended(self, backward: Backward) -> None:
        """A backward may put the sum in a new tensor, as it does for sparse gradients."""
        for applied in self._applied.values():
            applied.restamp()
            if applied.norms and applied.stamps:
                applied.norms[-1] = _norms(applied.stamps)
        self.set_busy(bool(self._applied))

    def before_update(self, update: AuditedOptimizer) -> None:
        applied = self._applied.pop(update, None)
        if applied is None or not (applied.norms or applied.as_left) or not self._remain(applied):
            return
        now, stack = _norms(applied.stamps), sites.current_stack()
        history = [*(applied.norms or [applied.as_left or {}] * 2), now]
        for model in update.models:
            if kept := {n: id(p) for n, p in model.network.parameters.items() if id(p) in now}:
                device = model.backend.device
                rows = [gather([then[key] for key in kept.values()], device) for then in history]
                found = (model, Moment.of_update(model), stack, list(kept), not applied.norms)
                judge = functools.partial(self.guarded, self._judge, *found)
                model.readings.ask([row.float() for row in rows], judge)

    def model_removed(self, model: AuditedModel) -> None:
        self._applied.clear()
        self._sentinels.clear()

    def _remain(self, applied: _Applied) -> bool:
        """Whether any gradient is still there."""
        if not applied.drop_cleared() or applied.optimizer.reference() is None:
            return False
        applied.optimizer.notes[KIND].sentinel = None
        return True

    def _judge(
        self,
        model: AuditedModel,
        born: Moment,
        stack: Stack,
        names: list[str],
        twice: bool,
        read: list[bytes],
    ) -> None:
        rows = [struct.unpack(f"{len(names)}f", row) for row in read]
        stale = [
            name
            for name, *norms in zip(names, *rows, strict=True)
            if _survived(norms) and not self.context.options.ignores(KIND, name)
        ]
        if stale:  # A layer that the model no longer has does no harm.
            audited, registered = model.network.parameters, model.network.named_tensors()
            stale = [n for n in stale if n not in registered or registered[n] is audited.get(n)]
        place = (sites.user_line(stack), model.key)
        if not stale or (finding := self.findings.once(KIND, model, place)) is None:
            return
        born.stamp(finding)
        set_place(finding, Place(stack))
        finding.cause.tensor = sites.printable(stale[0])
        name_parameters(finding, stale)
        finding.summary = "an update applies gradients that an earlier update has applied already"
        if twice:
            finding.evidence.why = "The optimizer steps twice, with no backward in between."
            finding.evidence.fix = "Step once for each backward. `scaler.step` steps the optimizer."
        else:
            finding.evidence.why = (
                "Nothing cleared them after the optimizer's last step. A backward adds to `.grad`,"
                " so this update holds the earlier gradient as well."
            )
            finding.evidence.fix = (
                "Call this optimizer's `zero_grad()` after each `step()`. To accumulate, step less"
                " often, and clear whenever you step."
            )
        self.findings.publish(finding)


def _survived(norms: list[float]) -> bool:
    """`norms` are those before and after each backward, and last the one at the update.

    A gradient that changes, and not by a backward, is one that the script writes itself.
    """
    accumulated = norms[0:-1:2] != norms[1::2]
    return all(norm > 0 for norm in norms) and (accumulated or len(set(norms)) == 1)


def _all_stamps(update: AuditedOptimizer) -> list[tuple[Tensor, int, int]]:
    return _stamps([each for _, parameters in update.shares for each in parameters])


def _stamps(parameters: list[Tensor]) -> list[tuple[Tensor, int, int]]:
    gradients = ((each, each.grad) for each in parameters)
    return [(each, id(grad), version_of(grad)) for each, grad in gradients if grad is not None]


def _norms(stamps: list[tuple[Tensor, int, int]]) -> dict[int, Tensor]:
    norms = foreach_norm([real_values(local_part(each.grad)) for each, _, _ in stamps], 2)
    return {id(each): norm for (each, _, _), norm in zip(stamps, norms, strict=True)}
