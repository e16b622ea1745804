"""`torch.distributed.pipelining`. A step is one of the schedule's, and is measured at its end.

Each rank replays its stages alone, from the activations and gradients that it has received.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradaudit import nested, torch_internals
from gradaudit.guard import guard
from gradaudit.host.events import ROUTE, Reaction
from gradaudit.host.notices import decline
from gradaudit.host.patching import routed, when_loaded, wrap
from gradaudit.torch_internals import fsdp, fsdp1
from gradaudit.torch_internals import pipelining as internals
from gradaudit.torch_internals.tensors import has_plain_values, storage_key
from gradaudit.values import real_values
from gradaudit.watch.agreeing import Agreeing
from gradaudit.watch.backend import Audits, Backend, WrapperBackend
from gradaudit.watch.measurement import Scan, joint_norm
from gradaudit.watch.network import Network


class Pipeline(Agreeing, WrapperBackend):
    """The schedule calls the stages' modules itself, so they are heard as with no wrapper."""

    values_cross_ranks = replays_on_every_rank = receives_activations = True

    @classmethod
    def patch(cls, audits: Audits) -> None:
        when_loaded("torch.distributed.pipelining", functools.partial(_patch, audits))

    @classmethod
    def claims(cls, module: nn.Module) -> bool:
        return False

    @classmethod
    def around(cls, wrapper: Any) -> Backend | str:
        stages = internals.stages_of(wrapper)
        modules = [each.submod for each in stages]
        if not any(True for each in modules for _ in each.parameters()):
            return "a pipeline with a rank that has no parameter is not supported"
        if any(map(_is_spread, modules)):
            return "a pipeline with DDP, FSDP or tensor parallelism inside is not supported"
        return cls(stages)

    def __init__(self, stages: Sequence[Any]) -> None:
        modules = [each.submod for each in stages]
        network = Network(modules, [p for each in modules for p in each.parameters()])
        network.class_name = "Pipeline"  # The auditor knows a model by it, on every rank.
        super().__init__(network, range(dist.get_world_size()), stages[0])
        self.groups = [stages[0].group]
        # Other pipelines hold replicas, and the script reduces among them.
        self.reduces_later = stages[0].group_size < len(self.ranks)
        self.accumulating = True
        self.stages = weakref.WeakSet(stages)
        self.received: set[int] = set()
        # The micro-batch of each backward in this step.
        self.micro_batches: list[int] = []
        self._device: torch.device = torch.device(stages[0].device)

    @property
    def device(self) -> torch.device:
        return self._device

    def has_gradients_to_measure(self) -> bool:
        return False

    def take_scans(self) -> list[Scan]:
        norm = joint_norm(list(map(real_values, self.network.gradients())), self.device)
        self._norm = norm
        return [Scan(list(self.network.parameters.values()), norm)]

    def share_of_squares(self) -> Tensor:
        return self._norm.square()

    def micro_batch_of(self, backward: int) -> int | None:
        return self.micro_batches[backward] if backward < len(self.micro_batches) else None

    def was_received(self, storage: int) -> bool:
        return storage in self.received


def _is_spread(root: nn.Module) -> bool:
    wrapped = any(
        isinstance(each, DistributedDataParallel) or fsdp.is_sharded(each) or fsdp1.is_unit(each)
        for each in root.modules()
    )
    return wrapped or not all(map(has_plain_values, root.parameters()))


def _patch(audits: Audits) -> None:
    wrap(internals.BUILD_STAGE, functools.partial(_stage_built, audits))
    handlers = {
        **dict.fromkeys(internals.STEPS, _Steps(audits).schedule_stepped),
        **dict.fromkeys(internals.SETUPS, routed("setup_call")),
        **dict.fromkeys(internals.RECEIVES, _received),
        internals.BACKWARD_OF_MICRO_BATCH: _backward,
        internals.SEND_AND_RECEIVE: routed("unheard_call"),
    }
    try:
        for path in handlers:
            torch_internals.resolve(path)
    except AttributeError:
        decline(f"the pipelines of torch {torch.__version__} are not supported")
        return
    for path, handler in handlers.items():
        wrap(path, handler)


def _stage_built(audits: Audits, args: Any, kwargs: Any) -> None:
    """A wrapper inside a stage would take what the stage receives for its batch."""
    if audits.expect_wrapper():
        audits.leave_alone(args[1] if len(args) > 1 else kwargs["submodule"])


def _backend_of(stage: object) -> Pipeline | None:
    return next((each for each in Pipeline.all() if stage in each.stages), None)


class _Steps:
    def __init__(self, audits: Audits) -> None:
        self._audits = audits
        self._declined: weakref.WeakSet[Any] = weakref.WeakSet()

    def schedule_stepped(self, args: Any, kwargs: Any) -> Reaction:
        if ROUTE.receiver.replaying or not internals.has_backward(args[0]):
            return None
        stage = internals.stages_of(args[0])[0]
        if (backend := _backend_of(stage) or self._audit(args[0], stage)) is None:
            return None
        backend.received.clear()
        backend.micro_batches.clear()
        return lambda _, error: None if error else ROUTE.receiver.step_ended(backend.wrapper())

    def _audit(self, schedule: Any, stage: Any) -> Pipeline | None:
        """All ranks of the pipeline are audited or none, since each step has a collective."""
        if stage in self._declined or not self._audits.expect_wrapper():
            return None
        backend = guard(Pipeline.around, schedule)
        model = guard(self._audits.adopt, backend) if isinstance(backend, Backend) else None
        refusals = torch.tensor(float(model is None), device=stage.device)
        dist.all_reduce(refusals, group=stage.group)
        if not refusals.item():
            return _backend_of(stage)
        self._declined.add(stage)
        decline(backend if isinstance(backend, str) else "a stage of the pipeline is not supported")
        if model is not None:
            self._audits.release(model)
        return None


def _received(args: Any, kwargs: Any) -> Reaction:
    if (backend := _backend_of(args[0])) is None:
        return None
    inner = ROUTE.receiver.unheard_call(args, kwargs)

    def finish(result: Any, error: BaseException | None) -> None:
        backend.received.update(map(storage_key, nested.find(result)))
        if callable(inner):
            inner(result, error)

    return finish


def _backward(args: Any, kwargs: Any) -> Reaction:
    if (backend := _backend_of(args[0])) is None or not args[0].has_backward:
        return None
    backend.micro_batches.append(args[1] if len(args) > 1 else kwargs["bwd_chunk_id"])
    return ROUTE.receiver.unheard_call(args, kwargs)
