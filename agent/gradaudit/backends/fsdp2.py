"""`fully_shard`. Only a shard's owner sees its NaN, so the ranks share one number in each step."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradaudit import nested, torch_internals
from gradaudit.guard import guard
from gradaudit.host.events import ROUTE, Instead, Reaction
from gradaudit.host.notices import decline
from gradaudit.host.patching import around, replace, when_loaded, wrap
from gradaudit.torch_internals import fsdp as internals
from gradaudit.torch_internals.compiler import never_compile
from gradaudit.torch_internals.engine import in_backward
from gradaudit.torch_internals.modes import in_graph_capture
from gradaudit.torch_internals.tensors import local_part
from gradaudit.watch.backend import Audits, Backend, WrapperBackend
from gradaudit.watch.measurement import NotFinite, Scan, gather, joint_norm
from gradaudit.watch.network import Network, trainable

# A replay needs the whole model on the origin rank.
MAX_GATHERED_BYTES = 16 << 30


class FSDP2(WrapperBackend):
    """Every rank makes the same collectives in the same order, whatever fails on one of them."""

    wrapper_name = "FSDP"
    holds_whole_model = False

    @classmethod
    def patch(cls, audits: Audits) -> None:
        when_loaded("torch.distributed.fsdp", _Patches(audits).install)

    @classmethod
    def claims(cls, module: nn.Module) -> bool:
        return internals.is_sharded(module)

    @classmethod
    def around(cls, wrapper: Any) -> Backend | str:
        records = [record for record, _ in internals.fsdp_params(wrapper)]
        if not records or any(map(internals.is_tensor_parallel, records)):
            return "tensor parallelism is not supported"
        return cls(wrapper)

    def __init__(self, root: nn.Module) -> None:
        records = internals.fsdp_params(root)
        self._shards = [(internals.sharded_parameter(each), dtype) for each, dtype in records]
        first: Any = self._shards[0][0]
        mesh = first.device_mesh
        ranks = sorted(mesh.mesh.flatten().tolist())
        super().__init__(Network([root], trainable(root)), ranks, root)
        self._device = torch.device(mesh.device_type)
        self._groups = [None] if len(self.ranks) == dist.get_world_size() else mesh.get_all_groups()
        self._replicas = mesh.size(0) if mesh.ndim == 2 else 1
        self._reduced_norm = torch.zeros(())
        # The step is faulty, and this rank has yet to say whether it wants the whole weights.
        self._owes_answer = False

    @property
    def device(self) -> torch.device:
        return self._device

    def scan_group(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Local gradients that are about to be reduced together."""
        norm = guard(joint_norm, gradients, self.device)
        self.scans.append(Scan(parameters, self._zero() if norm is None else norm))
        self.peers.begin_waiting()

    def has_gradients_to_measure(self) -> bool:
        self.accumulating = not self.scans
        return bool(self.scans)

    def reduced_norms(self, scans: Sequence[Scan], weights_norms: Sequence[Tensor]) -> list[Tensor]:
        share = guard(self._share_of_norm, [*(each.norm for each in scans), *weights_norms])
        self._reduced_norm = self._sum(self._zero() if share is None else share).sqrt()
        return [self._reduced_norm]

    def _share_of_norm(self, other_norms: Sequence[Tensor]) -> Tensor:
        shards = joint_norm(list(map(local_part, self.network.gradients())), self.device)
        # Times zero, these leave the norm alone unless one of them is not finite.
        return shards.square() / self._replicas + gather(other_norms, self.device).sum() * 0

    def agree(self, seen: NotFinite, reduced_norm: float | None) -> NotFinite:
        if math.isfinite(float(self._reduced_norm) if reduced_norm is None else reduced_norm):
            return NotFinite()
        agreed = NotFinite(*self._any_rank(*seen))
        self._owes_answer = agreed.gradient and not agreed.weights
        return agreed

    def gather_weights(self, wanted: bool) -> dict[int, Tensor] | None:
        if not self._owes_answer:
            return None
        self._owes_answer = False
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

    def finish_round(self) -> None:
        super().finish_round()
        self.gather_weights(wanted=False)

    def _any_rank(self, *flags: bool) -> list[bool]:
        counts = self._sum(torch.tensor(flags, dtype=torch.float32, device=self.device))
        return [count > 0 for count in counts.tolist()]

    def _sum(self, value: Tensor) -> Tensor:
        for group in self._groups:
            dist.all_reduce(value, group=group)
        return value

    def _zero(self) -> Tensor:
        return torch.zeros((), dtype=torch.float64, device=self.device)

    def prepare_replay(self) -> None:
        internals.replace_fsdp_hooks(
            self.network.roots[0],
            before=lambda policy: functools.partial(_cast_inputs, policy),
            after=lambda policy: functools.partial(_cast_output, policy),
        )

    def call_locally(self, args: Any, kwargs: Any) -> Any:
        moved = nested.replace((args, kwargs), Tensor, lambda each, _: each.to(self.device))
        return super().call_locally(*moved)


class _Patches:
    def __init__(self, audits: Audits) -> None:
        self._audits = audits
        self._inside_a_call = False

    def install(self) -> None:
        try:
            sharded = torch_internals.resolve("distributed.fsdp.FSDPModule")
            wrap(internals.FSDP_REDUCE, self._shards_reduced)
        except AttributeError:
            decline(f"FSDP2 of torch {torch.__version__} is not supported")
            return

        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            module: Any = super(sharded, self)
            return module.__call__(*args, **kwargs)

        never_compile(call, nor_callees=False)
        replace(sharded, "__call__", around(call, self._sharded_call))

    def _sharded_call(self, args: Any, kwargs: Any) -> Reaction:
        """The outermost sharded module that is called is the model."""
        if self._inside_a_call or ROUTE.receiver.replaying or in_backward():
            return None
        if self._audits.wants(args[0]) and self._audits.expect_wrapper():
            self._audits.audit(args[0])
        inner = ROUTE.receiver.model_call(args, kwargs)
        self._inside_a_call = True

        def finish(result: Any, error: BaseException | None) -> None:
            self._inside_a_call = False
            if inner is not None and not isinstance(inner, Instead):
                inner(result, error)

        return finish

    def _shards_reduced(self, args: Any, kwargs: Any) -> Reaction:
        shards = [internals.sharded_parameter(each) for each in args[0]]
        backend = next((each for each in FSDP2.all() if id(shards[0]) in each.network.names), None)
        if backend is None or in_graph_capture():
            return None
        backend.scan_group(shards, args[1])
        return lambda _result, _error: backend.peers.end_waiting()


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
