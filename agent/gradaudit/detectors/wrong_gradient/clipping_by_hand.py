"""Clipping by the wrong norm in the script's own code.

No call gives its limit away. It shows in a measure of the gradient that stays the same from step to
step, while the one that right clipping would hold still varies.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Detector
from gradaudit.detectors.wrong_gradient.check import Check, Flaw
from gradaudit.detectors.wrong_gradient.clipping import (
    LOOKS,
    SCALED_LIMIT,
    clipped_by_a_shard,
    clipped_while_scaled,
)
from gradaudit.measure.measurement import largest_of, norms_of
from gradaudit.measure.transfer import gather
from gradaudit.model.audited import AuditedModel, MeasuredStep
from gradaudit.sites import Stack
from gradaudit.tensors.values import real_values
from gradaudit.torch_internals.tensors import local_part, storage_key

# Over so many steps, the clipped measure must vary this many times less than the other.
_STEPS, _STEADIER = 4, 10
# Rounding in bfloat16 changes a norm by less than this.
_SAME = 0.01


@dataclass(slots=True)
class _Watch:
    last_round: int
    # The norm of this rank's shard of each gradient, as backward has left it.
    before: list[float] = field(default_factory=list)
    # By measure: its value in each step that clipped, and that of the one it is held against.
    seen: dict[str, list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))

    def is_steady(self, measure: str, value: float, other: float) -> bool:
        self.seen[measure].append((value, other))
        values, others = zip(*self.seen[measure][-_STEPS:], strict=True)
        spread, its_spread = (max(each) / min(each) - 1 for each in (values, others))
        return len(values) == _STEPS and spread < min(_SAME, its_spread / _STEADIER)


class ClippingByHand(Check):
    name = "clipping"
    follows = (Detector.after_backward, Detector.gradients_written)
    follows_at_rest = (Detector.gradients_written,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._watches: dict[AuditedModel, _Watch] = {}

    def is_wanted(self) -> bool:
        return False  # It needs no deep audit, which a sharded model may not get.

    def after_backward(self, step: MeasuredStep) -> None:
        model, watch = step.model, self._watches.get(step.model)
        if watch is None or model.round > watch.last_round or not model.backend.shares_norm:
            self.rest(model)
        else:
            watch.before = _shard_norms(model)

    def gradients_written(self, model: AuditedModel, still_scaled: bool) -> None:
        if (watch := self._watches.get(model)) is None:
            watch = self._watches[model] = _Watch(model.round + LOOKS)
            self.wake(model)
        if model.round <= watch.last_round and model.measured_healthy and model.reduced_norm:
            look = self._still_scaled if still_scaled else self._of_a_shard
            if flaw := look(model, watch):
                watch.last_round = -1
                self.report(flaw)

    def model_removed(self, model: AuditedModel) -> None:
        self._watches.pop(model, None)

    def _still_scaled(self, model: AuditedModel, watch: _Watch) -> Flaw | None:
        scale, now = model.progress.loss_scale, math.hypot(*_shard_norms(model))
        before = model.reduced_norm * scale
        if model.backend.shares_norm or not 0 < now < before / 2:
            return None
        values = (real_values(each) for each in model.network.gradients())
        largest = max(float(largest_of(each)) for each in values if each.numel())
        for measure, limit, norm in (("norm", now, before), ("largest", largest, math.inf)):
            if watch.is_steady(measure, limit, before) and limit < scale * SCALED_LIMIT:
                return clipped_while_scaled(model, self._writer(model), limit, scale, norm)
        return None

    def _of_a_shard(self, model: AuditedModel, watch: _Watch) -> Flaw | None:
        before, watch.before = watch.before, []
        if not before or len(now := _shard_norms(model)) != len(before):
            return None
        factors = [new / old for new, old in zip(now, before, strict=True) if old]
        own = math.hypot(*before) / (model.progress.loss_scale or 1.0)
        limit, whole = math.hypot(*now), model.reduced_norm
        alike = len(factors) > 1 and max(factors) < (1 + _SAME) * min(factors)
        if alike and limit < (1 - _SAME) * own and own < 0.95 * whole:
            if watch.is_steady("shard", limit, whole * limit / own):
                return clipped_by_a_shard(model, self._writer(model), limit, own)
        return None

    def _writer(self, model: AuditedModel) -> Stack:
        """The latest call that has written a gradient."""
        log, gradients = self.context.recorder.log, model.network.gradients()
        keys = {storage_key(local_part(each)) for each in gradients}
        for entry in reversed(log.context):
            written = (each.memory.key for each in entry.written_operands)
            if entry.phase is log.phase and not keys.isdisjoint(written):
                return entry.stack
        return ()


def _shard_norms(model: AuditedModel) -> list[float]:
    values = [real_values(local_part(each)) for each in model.network.gradients()]
    return gather(norms_of(values), model.backend.device).tolist()[: len(values)]
