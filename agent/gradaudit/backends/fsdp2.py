"""A model under `fully_shard`. Only a shard's owner sees its NaN, so ranks share one scalar."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradaudit import nested
from gradaudit.guard import guard
from gradaudit.torch_internals.fsdp import fsdp_params, replace_fsdp_hooks, sharded_parameter
from gradaudit.torch_internals.tensors import local_part
from gradaudit.watch.measurement import Scan, gather, joint_norm
from gradaudit.watch.model import AuditedModel, Trouble, trainable

# A replay needs the whole model on the origin rank.
MAX_GATHERED_BYTES = 16 << 30


class FSDPModel(AuditedModel):
    sharded = True

    def __init__(self, root: nn.Module, ordinal: Callable[[str], int]) -> None:
        records = list(fsdp_params(root))
        self._shards = [(sharded_parameter(each), dtype) for each, dtype in records]
        first: Any = self._shards[0][0]
        mesh = first.device_mesh
        ranks = sorted(mesh.mesh.flatten().tolist())
        super().__init__(root, root, trainable(root), ranks, ordinal, lambda name: False)
        self.device = torch.device(mesh.device_type)
        self._groups = [None] if len(ranks) == dist.get_world_size() else mesh.get_all_groups()
        self._local_norms: list[Tensor] = []
        self._replicas = mesh.size(0) if mesh.ndim == 2 else 1

    def scan_group(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        # Whatever fails here, this rank must still join the all-reduce at the end of backward.
        self.parts.append(Scan(parameters, torch.zeros((), device=self.device)))
        guard(super().scan_group, parameters, gradients)

    def reduced(self) -> bool:
        self.accumulating = not self.parts
        self._local_norms = [part.norm for part in self.parts]
        return bool(self.parts)

    def reduced_norms(self, weights_norms: Sequence[Tensor]) -> list[Tensor]:
        share = guard(self._share_of_norm, weights_norms)
        if share is None:
            share = torch.zeros((), dtype=torch.float64, device=self.device)
        return [self._sum(share).sqrt()]

    def _share_of_norm(self, weights_norms: Sequence[Tensor]) -> Tensor:
        gradients = (each.grad for each in self.parameters.values() if each.grad is not None)
        shards = joint_norm([local_part(each) for each in gradients], self.device)
        # Times zero, these leave the norm alone unless one of them is not finite.
        others = gather([*self._local_norms, *weights_norms], self.device).sum() * 0
        return shards.square() / self._replicas + others

    def agree(self, trouble: Trouble) -> Trouble:
        return Trouble(*self._any_rank(*trouble))

    def _any_rank(self, *flags: bool) -> list[bool]:
        counts = self._sum(torch.tensor(flags, dtype=torch.float32, device=self.device))
        return [count > 0 for count in counts.tolist()]

    def _sum(self, value: Tensor) -> Tensor:
        for group in self._groups:
            dist.all_reduce(value, group=group)
        return value

    def gather_weights(self, wanted: bool) -> dict[int, Tensor] | None:
        """The collectives follow a fixed order and precede the replay, so none can be missed."""
        sizes = [each.numel() * each.itemsize for each, _ in self._shards]
        wanted = wanted and _has_room(self.device, sum(sizes) + 4 * max(sizes))
        cramped = not _has_room(self.device, 4 * max(sizes))
        some_want, some_cannot = self._any_rank(wanted, cramped)
        if sum(sizes) > MAX_GATHERED_BYTES or some_cannot or not some_want:
            return None
        whole = {}
        with torch.no_grad():
            for shard, dtype in self._shards:
                sharded: Any = shard.detach().to(self.device, dtype)
                gathered = sharded.full_tensor()
                if wanted:
                    whole[id(shard)] = gathered
        return whole if wanted else None

    def prepare_replay(self) -> None:
        replace_fsdp_hooks(
            self.root,
            before=lambda policy: functools.partial(_cast_inputs, policy),
            after=lambda policy: functools.partial(_cast_output, policy),
        )

    def call_locally(self, args: Any, kwargs: Any) -> Any:
        args, kwargs = nested.replace((args, kwargs), Tensor, lambda each, _: each.to(self.device))
        return self.root(*args, **kwargs)


def _has_room(device: torch.device, size: int) -> bool:
    if device.type != "cuda":
        return True
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached > size


def _cast_inputs(policy: Any, _module: nn.Module, args: Any, kwargs: Any) -> Any:
    return _cast((args, kwargs), policy.param_dtype if policy.cast_forward_inputs else None)


def _cast_output(policy: Any, _module: nn.Module, _args: Any, output: Any) -> Any:
    return _cast(output, policy.output_dtype)


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return value
    return nested.replace(
        value, Tensor, lambda each, _: each.to(dtype) if each.is_floating_point() else each
    )
