"""Telling a scaler's routine overflow from a fault, with no replay."""

import math

from gradaudit.model.audited import MeasuredStep

# A gradient that overflows at a lower scale than this is suspect, even in the first steps.
_LOWEST_ROUTINE_SCALE = 16.0
# With the scale in it. Float16 ends at 65,504.
_FAR_FROM_THE_LIMIT = 256.0


def is_routine(step: MeasuredStep) -> bool:
    """For a step whose loss was finite. Any other overflow is replayed at a scale of 1."""
    scale, norms = step.measured.loss_scale or 0.0, step.measured.part_norms
    if not step.scaler_may_explain or scale <= _LOWEST_ROUTINE_SCALE:
        return False
    largest = max(filter(math.isfinite, norms), default=0.0)
    if scale > step.model.healthy_scale:  # It is still settling, or has just grown.
        return not 0 < largest < _FAR_FROM_THE_LIMIT
    # A derivative that is undefined nearly always leaves a NaN somewhere.
    return largest >= _FAR_FROM_THE_LIMIT and not any(map(math.isnan, norms))
