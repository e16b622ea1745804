"""The script's clipping of gradients."""

import functools
import math
from numbers import Real
from typing import Any

from torch import Tensor

from gradaudit.detectors.base.detector import Clip, Detector
from gradaudit.hooks.events import Instead, Reaction
from gradaudit.hooks.patching import hide
from gradaudit.hooks.route import ROUTE, handle
from gradaudit.loop.backward import Backwards
from gradaudit.loop.parts import Handlers, Parts
from gradaudit.torch_internals.optimizers import has_yet_to_unscale, norms_reported


class Clips(Handlers):
    def __init__(self, parts: Parts, backwards: Backwards) -> None:
        super().__init__(parts)
        self._backwards = backwards

    def norm_clipping(self, args: Any, kwargs: Any) -> Reaction:
        limit = args[1] if len(args) > 1 else kwargs.get("max_norm")
        order = args[2] if len(args) > 2 else kwargs.get("norm_type", 2)
        late = self._verdicts.pending is not None and ROUTE.is_current()
        if late and isinstance(limit, Real) and not math.isnan(limit) and order == 2:
            if not self._followers[Detector.gradients_clipped]:
                hide()
                return Instead(self._clip_and_measure)
        return self._clipping(limit, order)

    def value_clipping(self, args: Any, kwargs: Any) -> Reaction:
        return self._clipping(args[1] if len(args) > 1 else kwargs.get("clip_value"), None)

    def _clip_and_measure(self, original: Any, args: Any, kwargs: Any) -> Any:
        """A pass over a large model's gradients costs 1% of a step, and clipping makes it too."""
        try:
            with norms_reported(functools.partial(handle, self._verdicts.note_clipping)):
                return original(*args, **kwargs)
        finally:
            handle(self._verdicts.start_measuring)

    def _clipping(self, limit: Any, order: Any) -> Reaction:
        """It needs a record and a second look only if its limit can make gradients non-finite."""
        if self._verdicts.pending is not None and ROUTE.is_current():
            self._verdicts.start_measuring()
        if not isinstance(limit, Real) or math.isnan(limit):
            return None
        # Scripts pass infinity to learn the norm. That is NaN if the norm overflows too.
        if math.isinf(limit):
            return hide() if all(model.measured_modest for model in self._models) else None
        hide()
        if self._followers[Detector.gradients_clipped] and ROUTE.is_current():
            return Instead(functools.partial(self._clip_and_tell, float(limit), order))
        return None

    def _clip_and_tell(
        self, limit: float, order: Any, original: Any, args: Any, kwargs: Any
    ) -> Any:
        given = args[0] if args else kwargs["parameters"]
        parameters = [given] if isinstance(given, Tensor) else list(given)
        given = parameters or given  # It warns of a generator that is empty.
        if args:
            norm = original(given, *args[1:], **kwargs)
        else:
            norm = original(**(kwargs | {"parameters": given}))
        handle(self._tell, parameters, limit, order, norm)
        return norm

    def _tell(
        self, parameters: list[Tensor], limit: float, order: Any, norm: Tensor | None
    ) -> None:
        scaler, scale = self._backwards.scaler, self._backwards.loss_scale
        clipped = [each for each in parameters if each.grad is not None]
        for model in self._models.by_parameter.get(id(clipped[0]), ())[:1] if clipped else ():
            scaled = model.progress.loss_scale and scaler is not None and has_yet_to_unscale(scaler)
            clip = Clip(limit, order, norm, len(clipped), scale if scaled else None)
            self._detectors.tell_about((model,), Detector.gradients_clipped, model, clip)
