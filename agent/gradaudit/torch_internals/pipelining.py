"""The schedules and stages of `torch.distributed.pipelining`."""

from typing import Any

_STAGE = "distributed.pipelining.stage._PipelineStageBase"
_SCHEDULES = "distributed.pipelining.schedules"

BUILD_STAGE = f"{_STAGE}.__init__"
STEPS = (f"{_SCHEDULES}.PipelineScheduleSingle.step", f"{_SCHEDULES}.PipelineScheduleMulti.step")
# These run the stages on empty tensors to learn their shapes, and make the buffers for receiving.
SETUPS = (
    f"{_SCHEDULES}.PipelineScheduleSingle._initialize_stage",
    f"{_SCHEDULES}.PipelineScheduleMulti._initialize_stages",
)
# These return what another stage has sent for one micro-batch.
RECEIVES = (f"{_STAGE}._retrieve_recv_activations", f"{_STAGE}._retrieve_recv_grads")
BACKWARDS_OF_MICRO_BATCH = (f"{_STAGE}.backward_one_chunk", f"{_STAGE}.backward_weight_one_chunk")
# The first half of a backward that a zero-bubble schedule splits in two.
BACKWARD_TO_INPUTS = "distributed.pipelining.stage.stage_backward_input"
COMMUNICATIONS = (f"{_SCHEDULES}._batch_p2p", f"{_STAGE}.perform_reduce_grad")


def stages_of(schedule: Any) -> list[Any]:
    return list(getattr(schedule, "_stages", None) or [schedule._stage])


def gradient_factor(schedule: Any) -> float:
    """What a schedule multiplies the gradients by, after the last backward and any reduction."""
    return float(1 / schedule._n_microbatches if schedule.scale_grads else 1)


def has_backward(schedule: Any) -> bool:
    return bool(schedule._has_backward)
