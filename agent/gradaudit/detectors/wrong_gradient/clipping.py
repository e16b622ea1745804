"""Clipping by the wrong norm: with the loss scale still in it, or of this rank's shard alone."""

import math

from torch import Tensor

from gradaudit import sites
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Clip, Detector
from gradaudit.detectors.wrong_gradient.check import Check, Flaw, percent
from gradaudit.model.audited import AuditedModel
from gradaudit.sites import Place, Stack
from gradaudit.torch_internals.tensors import is_dtensor

# It looks at so many of a model's first clippings, and reads a norm only where it has a suspicion.
LOOKS = 40
# A limit of at least this share of the loss scale has been scaled too.
SCALED_LIMIT = 1 / 64


class Clipping(Check):
    name = "clipping"
    follows = (Detector.gradients_clipped,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._looks: dict[AuditedModel, int] = {}

    def is_wanted(self) -> bool:
        return False  # It needs no deep audit, which a sharded model may not get.

    def gradients_clipped(self, model: AuditedModel, clip: Clip) -> None:
        looks = self._looks[model] = self._looks.get(model, 0) + 1
        flaw, norm = None, clip.norm
        own_shard = model.backend.shares_norm and norm is not None and not is_dtensor(norm)
        if clip.loss_scale is not None:
            flaw = self._still_scaled(model, clip, clip.loss_scale)
        elif own_shard and clip.tensors == len(model.network.gradients()):
            flaw = self._of_a_shard(model, clip)
        else:
            looks = LOOKS
            self.passed()
        if flaw is not None:
            self.report(flaw)
        if flaw is not None or looks >= LOOKS:
            self.rest(model)

    def model_removed(self, model: AuditedModel) -> None:
        self._looks.pop(model, None)

    def _still_scaled(self, model: AuditedModel, clip: Clip, loss_scale: Tensor) -> Flaw | None:
        scale = float(loss_scale)
        if clip.limit >= scale * SCALED_LIMIT or self.context.recorder.log.phase.touched:
            self.passed()
            return None
        norm = math.inf if clip.norm is None else float(clip.norm)
        if clip.norm is not None and not (math.isfinite(norm) and norm > 2 * clip.limit):
            return None
        return clipped_while_scaled(model, sites.current_stack(), clip.limit, scale, norm)

    def _of_a_shard(self, model: AuditedModel, clip: Clip) -> Flaw | None:
        whole, own = model.reduced_norm, math.nan if clip.norm is None else float(clip.norm)
        untouched = clip.order == 2 and not self.context.recorder.log.phase.touched
        if not (untouched and own < 0.95 * whole and whole > clip.limit):
            if own >= 0.95 * whole:
                self.passed()
            return None
        return clipped_by_a_shard(model, sites.current_stack(), clip.limit, own)


def clipped_while_scaled(
    model: AuditedModel, stack: Stack, limit: float, scale: float, norm: float
) -> Flaw:
    """`norm` is infinite where each value is clipped by itself."""
    factor = min(scale, norm / limit)
    times = f"{'up to ' * math.isinf(norm)}{factor:,.0f} times"
    return Flaw(
        model=model,
        step=model.measured_step,
        place=Place(stack),
        severity="error",
        summary=f"gradients are clipped before they are unscaled, and end {times} too small",
        why=f"They still hold the loss scale of {scale:,.0f} when they are clipped to"
        f" {limit:.3g}, and are divided by it afterwards.",
        fix="Call `scaler.unscale_(optimizer)` before clipping.",
        size=factor,
        parameters=list(model.network.parameters),
    )


def clipped_by_a_shard(model: AuditedModel, stack: Stack, limit: float, own: float) -> Flaw:
    """`own` is the norm of this rank's shard."""
    whole = model.reduced_norm
    size = whole / max(own, limit) - 1
    return Flaw(
        model=model,
        step=model.measured_step,
        place=Place(stack),
        summary=f"each rank clips by the norm of its own shard, which leaves it {percent(size)}"
        " too large",
        why=f"This rank's shard has a norm of {own:.3g}, and the whole gradient {whole:.3g}."
        " So each shard is scaled by a factor of its own.",
        fix="Under FSDP1 call `model.clip_grad_norm_()`. With DTensors, clip those and not"
        " their local parts.",
        size=size,
        parameters=list(model.network.parameters),
    )
