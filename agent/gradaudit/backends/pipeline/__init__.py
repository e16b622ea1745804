"""`torch.distributed.pipelining`: following a schedule, whose first step shows the stages."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradaudit.backends.base.mesh import size_of
from gradaudit.backends.base.sharded import Sharded
from gradaudit.backends.pipeline.inside import Inside, look_inside
from gradaudit.backends.pipeline.stages import ShardedStages, Stages, WholeStages
from gradaudit.guard import guard
from gradaudit.hooks.events import Reaction
from gradaudit.hooks.patching import hide
from gradaudit.hooks.route import ROUTE
from gradaudit.model.backend import Audits
from gradaudit.notices import decline
from gradaudit.tensors import nested
from gradaudit.torch_internals import pipelining as internals
from gradaudit.torch_internals.tensors import storage_key

_UNLIKE = "a pipeline whose stages are spread in different ways is not supported"


def stage_built(audits: Audits, args: Any, kwargs: Any) -> None:
    """A wrapper inside a stage would take what the stage receives for its batch."""
    if audits.expect_wrapper():
        audits.leave_alone(args[1] if len(args) > 1 else kwargs["submodule"])


def _backend_of(stage: object) -> Stages | None:
    return next((each for each in Stages.all() if stage in each.stages), None)


class Steps:
    def __init__(self, audits: Audits) -> None:
        self._audits = audits
        self._declined: weakref.WeakSet[Any] = weakref.WeakSet()

    def schedule_stepped(self, args: Any, kwargs: Any) -> Reaction:
        if ROUTE.receiver.replaying or not internals.has_backward(args[0]):
            return None
        stages = internals.stages_of(args[0])
        if (backend := _backend_of(stages[0]) or self._audit(stages)) is None:
            return None
        backend.begin_step(internals.gradient_factor(args[0]))
        return lambda _, error: None if error else ROUTE.receiver.step_ended(backend.wrapper())

    def _audit(self, stages: Sequence[Any]) -> Stages | None:
        """All ranks of the pipeline are audited or none, since each step has a collective."""
        if stages[0] in self._declined or not self._audits.expect_wrapper():
            return None
        found = [guard(look_inside, each.submod) for each in stages]
        insides = [each for each in found if isinstance(each, Inside)]
        reason = next((each for each in found if isinstance(each, str)), None)
        backend = guard(_backend_for, stages, insides) if len(insides) == len(found) else reason
        model = guard(self._audits.adopt, backend) if isinstance(backend, Stages) else None
        groups = insides[0].groups if insides else ()
        way = 2 * size_of(groups) + isinstance(backend, Sharded)
        refused, most, minus_least = _largest([model is None, way, -way], stages[0], groups)
        if not refused and most == -minus_least:
            return _backend_of(stages[0])
        self._declined.add(stages[0])
        if isinstance(backend, str) or not refused:
            decline(backend if isinstance(backend, str) else _UNLIKE)
        else:
            decline("a stage of the pipeline is not supported")
        if model is not None:
            self._audits.release(model)
        for each in insides:
            each.backend.close()
        return None


def _backend_for(stages: Sequence[Any], insides: Sequence[Inside]) -> Stages | str:
    if not any(each.backend.network.parameters for each in insides):
        return "a pipeline with a rank that has no parameter is not supported"
    if len({(type(each.backend), size_of(each.groups)) for each in insides}) > 1:
        return _UNLIKE
    sharded = isinstance(insides[0].backend, Sharded)
    return (ShardedStages if sharded else WholeStages)(stages, insides)


def _largest(numbers: Sequence[int], stage: Any, groups: Sequence[Any]) -> list[float]:
    """Of each number, over the ranks that share this stage and then over the stages."""
    values = torch.tensor(numbers, dtype=torch.float32, device=stage.device)
    for group in (*groups, stage.group):
        dist.all_reduce(values, dist.ReduceOp.MAX, group=group)
    return values.tolist()


def received(args: Any, kwargs: Any) -> Reaction:
    if (backend := _backend_of(args[0])) is None:
        return None
    hide()
    return lambda result, _error: backend.received.update(map(storage_key, nested.find(result)))


def backward(args: Any, kwargs: Any) -> Reaction:
    if (backend := _backend_of(args[0])) is None or not args[0].has_backward:
        return None
    backend.micro_batch = args[1] if len(args) > 1 else kwargs["bwd_chunk_id"]
    return hide()


def backward_to_inputs(args: Any, kwargs: Any) -> Reaction:
    """The weights get their gradients later. A replay runs both halves as one backward."""
    if not Stages.all():
        return None
    outputs, gradients = args[0], args[1] or [None] * len(args[0])
    used = [pair for pair in zip(outputs, gradients, strict=False) if pair[0].requires_grad]
    return ROUTE.receiver.backward([list(each) for each in zip(*used, strict=True)], {})
