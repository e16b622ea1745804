"""`FullyShardedDataParallel`, whose units each join their parameters into one flat shard."""

import functools
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradaudit.backends.base.fsdp import FSDP
from gradaudit.backends.base.mesh import size_of
from gradaudit.hooks.captures import in_graph_capture
from gradaudit.hooks.events import Reaction
from gradaudit.model.backend import Audits, Backend, CopyOf
from gradaudit.model.shards import ShardedWeight, piece_lengths
from gradaudit.tensors import nested
from gradaudit.tensors.values import is_finite
from gradaudit.torch_internals import fsdp1 as internals

_NAMED_PARTS = 4


class FSDP1(FSDP):
    fits_in_a_capsule = False

    @classmethod
    def claims(cls, module: nn.Module) -> bool:
        return internals.is_unit(module)

    @classmethod
    def around(cls, wrapper: Any) -> Backend | str:
        units = internals.units(wrapper)
        if any(map(internals.has_extension, units)):
            return "FSDP1 with tensor parallelism is not supported"
        if not internals.handles(wrapper):
            return "an FSDP1 model that shards no parameter is not supported"
        if len({size_of(internals.groups_of(each)) for each in units}) > 1:
            return "FSDP1 with units over different ranks is not supported"
        groups = internals.groups_of(wrapper)
        if len(groups) > 1 and size_of(groups) < dist.get_world_size():
            return "FSDP1's hybrid sharding over a part of the ranks is not supported"
        return cls(wrapper)

    def __init__(self, root: Any) -> None:
        groups = internals.groups_of(root)
        whole_world = size_of(groups) == dist.get_world_size()
        ranks = dist.get_process_group_ranks(None if whole_world else groups[0])
        super().__init__(root, ranks, root.compute_device)
        self.groups = [None] if whole_world else groups
        # By the id of each flat parameter: what the script's optimizer has of it.
        self.parameters_in: dict[int, list[Tensor]] = {}
        handles = internals.handles(root)
        for handle in handles:
            originals = internals.original_parameters(handle)
            self.parameters_in[id(handle.flat_param)] = originals or [handle.flat_param]
            if originals is None:
                self._name_after_its_parts(handle)
        with_weights = filter(internals.handle_of, internals.units(root))
        finest = min(with_weights, key=lambda each: len(internals.replica_ranks(each)))
        replicas = internals.replica_ranks(finest)
        self.sit_among(internals.shard_ranks(internals.handle_of(finest)), replicas)
        self.replicas_agree &= not internals.has_communication_hook(finest)
        self.replicas = len(replicas)

    def _names_of_parts(self, handle: Any) -> list[str]:
        paths = self.network.module_paths()
        holders = internals.holders_of(handle)
        return [f"{paths[id(module)]}.{name}".lstrip(".") for module, name in holders]

    def _name_after_its_parts(self, handle: Any) -> None:
        names = self._names_of_parts(handle)
        more = [f"{len(names) - _NAMED_PARTS} more"] if len(names) > _NAMED_PARTS else []
        self.network.rename(handle.flat_param, "+".join(names[:_NAMED_PARTS] + more))

    def name_where_not_finite(self, name: str, own_part: Tensor) -> str:
        flat = self.network.parameters[name]
        for handle in (each for each in self._handles() if each.flat_param is flat):
            # Between forward and backward the flat parameter may be whole.
            is_shard = len(own_part) == len(internals.local_shard(handle))
            offset = _shard_start(handle) if is_shard else 0
            for part, own in zip(
                internals.parts_of(handle), self._names_of_parts(handle), strict=True
            ):
                start, end = part.start - offset, part.start + part.shape.numel() - offset
                if not is_finite(own_part[max(0, start) : max(0, end)]):
                    return own
        return name

    def _handles(self) -> list[Any]:
        return [each for root in self.network.roots for each in internals.handles(root)]

    def compared_parameters(self) -> list[str]:
        """Ignored parameters are not reduced."""
        reduced = {id(each) for parts in self.parameters_in.values() for each in parts}
        names = super().compared_parameters()
        return [name for name in names if id(self.network.parameters[name]) in reduced]

    def note_update(self, optimizer: Optimizer) -> None:
        self.replicas_agree &= not self.accumulating  # Under local SGD they part on purpose.

    def before_unit_reduced(self, handle: Any) -> Reaction:
        self.updates_in_backward |= internals.updates_in_backward(handle)
        flat = handle.flat_param
        return self.before_reduction(self.parameters_in[id(flat)], [flat.grad])

    def sharded_weights(self) -> list[ShardedWeight]:
        return [each for handle in self._handles() for each in _describe(handle)]

    def prepare_replay(self, copy_of: CopyOf) -> None:
        for root in map(copy_of, self.network.roots):
            for unit in internals.units(root):
                vars(unit)["forward"] = functools.partial(_forward_alone, unit, unit is root)


def _shard_start(handle: Any) -> int:
    """Where this rank's shard begins in the whole flat parameter."""
    place = internals.shard_ranks(handle).index(dist.get_rank())
    return place * len(internals.local_shard(handle))


def _describe(handle: Any) -> Iterator[ShardedWeight]:
    shard, ranks = internals.local_shard(handle).detach(), internals.shard_ranks(handle)
    originals = internals.original_parameters(handle)
    for index, part in enumerate(internals.parts_of(handle)):
        lengths = piece_lengths(ranks, len(shard), part.start, part.start + part.shape.numel())
        start = max(0, part.start - _shard_start(handle))
        yield ShardedWeight(
            handle.flat_param if originals is None else originals[index],
            None if originals is None else originals[index],
            part.holders,
            part.shape,
            internals.forward_dtype(handle),
            own=shard[start : start + lengths[dist.get_rank()]],
            lengths=lengths,
            strides=part.strides,
        )


def _forward_alone(unit: Any, is_root: bool, /, *args: Any, **kwargs: Any) -> Any:
    handle, policy = internals.handle_of(unit), unit.mixed_precision
    casts = (is_root and policy.cast_root_forward_inputs) or (handle and policy.cast_forward_inputs)
    if casts:
        args, kwargs = nested.cast_floats((args, kwargs), policy.param_dtype)
    return internals.call_wrapped(unit, args, kwargs)


def built(audits: Audits, args: Any, kwargs: Any) -> None:
    audits.expect_wrapper()


def unit_reduced(args: Any, kwargs: Any) -> Reaction:
    flat = id(args[1].flat_param)
    backend = next((each for each in FSDP1.all() if flat in each.parameters_in), None)
    if backend is None or in_graph_capture():
        return None
    return backend.before_unit_reduced(args[1])
