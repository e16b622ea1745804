"""The schedules and stages of `torch.distributed.pipelining`."""

from typing import Any


def stages_of(schedule: Any) -> list[Any]:
    return list(getattr(schedule, "_stages", None) or [schedule._stage])


def gradient_factor(schedule: Any) -> float:
    """What a schedule multiplies the gradients by, after the last backward and any reduction."""
    return float(1 / schedule._n_microbatches if schedule.scale_grads else 1)


def has_backward(schedule: Any) -> bool:
    return bool(schedule._has_backward)
