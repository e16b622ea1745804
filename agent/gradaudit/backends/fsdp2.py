"""`fully_shard`. Only a shard's owner sees its NaN, so the ranks share one number in each step."""

import functools
import math
import operator
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradaudit.backends.base.fsdp import FSDP
from gradaudit.backends.base.outermost_call import OutermostCall
from gradaudit.hooks.captures import in_graph_capture
from gradaudit.hooks.events import Instead, Reaction
from gradaudit.hooks.patching import around
from gradaudit.hooks.route import ROUTE
from gradaudit.model.backend import Audits, Backend, CopyOf
from gradaudit.model.shards import ShardedWeight, piece_lengths
from gradaudit.tensors import nested
from gradaudit.torch_internals import fsdp as internals
from gradaudit.torch_internals.tensors import distributed_like, local_part

# In the log, this keyword names the method that the script has called in place of the root.
_METHOD = "gradaudit_method"


class FSDP2(FSDP):
    @classmethod
    def claims(cls, module: nn.Module) -> bool:
        return internals.is_sharded(module)

    @classmethod
    def around(cls, wrapper: Any) -> Backend | str:
        records = [record for record, _ in internals.fsdp_params(wrapper)]
        if not records:
            return "an FSDP2 model that shards no parameter is not supported"
        meshes = {
            each.mesh for each in filter(None, map(internals.tensor_parallel_layout, records))
        }
        if len(meshes) > 1 or any(each.ndim > 1 for each in meshes):
            return "tensor parallelism over several meshes or dimensions is not supported"
        return cls(wrapper)

    def __init__(self, root: nn.Module) -> None:
        records = [record for record, _ in internals.fsdp_params(root)]
        layouts = [internals.tensor_parallel_layout(each) for each in records]
        split = next((index for index, each in enumerate(layouts) if each), None)
        widest: Any = internals.sharded_parameter(records[split or 0])
        mesh = widest.device_mesh
        ranks = sorted(mesh.mesh.flatten().tolist())
        super().__init__(root, ranks, torch.device(mesh.device_type))
        self.groups = [None] if len(self.ranks) == dist.get_world_size() else mesh.get_all_groups()
        replicas = internals.replica_ranks(records[split or 0])
        part = None if split is None else layouts[split].mesh.get_local_rank()
        self.sit_among(internals.shard_ranks(records[split or 0]), replicas, part)
        self.replicas = len(replicas)
        alike = (each for each in records if internals.replica_ranks(each) == replicas)
        self._compared = {id(internals.sharded_parameter(each)) for each in alike}
        # By the id of each whole parameter that forward uses, which it makes in its first call.
        self._shards: dict[int, Tensor] = {}
        # A record refers to its module, and a frozen model's back end must not keep that alive.
        self._not_yet_whole = self._records = records if self.network.parameters else []
        self._shards_at_first = list(map(internals.sharded_parameter, self._records))
        if split is not None:
            self.replay_group = layouts[split].mesh.get_group()
            self.values_cross_ranks = self.replays_on_every_rank = True
            self.fits_in_a_capsule = False

    def share_of_squares(self) -> Tensor:
        for root in self.network.roots:
            for event in internals.unfinished_reductions(root):
                event.wait()  # The stream waits, and the host does not.
        return super().share_of_squares()

    def is_outdated(self) -> bool:
        """Loading a state with `assign` makes new parameters."""
        now = list(map(internals.sharded_parameter, self._records))
        if not (any(map(operator.is_not, now, self._shards_at_first)) or super().is_outdated()):
            return False
        # After an evaluation the root still has whole parameters in the place of its shards.
        return set(map(id, now)) <= set(map(id, self.network.named_tensors().values()))

    def compared_parameters(self) -> list[str]:
        """Ignored parameters are not reduced, and experts may lie on a mesh of their own."""
        names = super().compared_parameters()
        return [name for name in names if id(self.network.parameters[name]) in self._compared]

    def audits_deeply(self) -> bool:
        return self.replay_group is None

    def parameter_behind(self, used: Tensor) -> Tensor:
        if id(used) not in self._shards:
            waiting, self._not_yet_whole = self._not_yet_whole, []
            for record in waiting:
                if (whole := internals.unsharded_parameter(record)) is None:
                    self._not_yet_whole.append(record)
                else:
                    self._shards[id(whole)] = internals.sharded_parameter(record)
        return self._shards.get(id(used), used)

    def trains(self, parameter: Tensor) -> bool:
        behind = self.parameter_behind(parameter)
        return behind is not parameter or super().trains(parameter)

    def sharded_weights(self) -> list[ShardedWeight]:
        records = (each for root in self.network.roots for each in internals.fsdp_params(root))
        return [_describe(record, dtype) for record, dtype in records]

    def prepare_replay(self, copy_of: CopyOf) -> None:
        internals.replace_fsdp_hooks(
            self.network.roots[0],
            copy_of,
            before=lambda policy: functools.partial(_cast_inputs, policy),
            after=lambda policy: functools.partial(_cast_output, policy),
        )

    def call_locally(self, copy_of: CopyOf, args: Any, kwargs: Any) -> Any:
        if _METHOD not in kwargs:
            return super().call_locally(copy_of, args, kwargs)
        args, kwargs = self.on_device((args, dict(kwargs)))
        policy = internals.precision_of(root := self.network.roots[0])
        return _call_method(copy_of(root), policy, kwargs.pop(_METHOD), args, kwargs)


def _describe(record: Any, dtype: torch.dtype | None) -> ShardedWeight:
    shard, layout = internals.sharded_parameter(record), internals.tensor_parallel_layout(record)
    shape, dim = internals.whole_shape(record), internals.shard_dimension(record)
    ranks = internals.shard_ranks(record)
    return ShardedWeight(
        shard,
        internals.unsharded_parameter(record),
        internals.holders_of(record),
        shape,
        dtype if dtype is not None and shard.is_floating_point() else shard.dtype,
        own=local_part(shard).detach(),
        lengths=piece_lengths(ranks, math.ceil(shape[dim] / len(ranks)), 0, shape[dim]),
        dim=dim,
        distribute=layout and distributed_like(layout),
    )


class FSDP2Calls:
    def __init__(self, audits: Audits) -> None:
        self.module_called = OutermostCall(audits)

    def method_registered(self, args: Any, kwargs: Any) -> Reaction:
        given = dict(zip(("module", "method_name"), args, strict=False)) | kwargs
        module, name = given["module"], given["method_name"]

        def finish(_result: Any, error: BaseException | None) -> None:
            if error is None and internals.is_sharded(module):
                handler = functools.partial(self._method_called, name)
                method = around(getattr(module, name).__func__, handler)
                setattr(module, name, MethodType(method, module))

        return finish

    def _method_called(self, name: str, args: Any, kwargs: Any) -> Reaction:
        reaction = self.module_called(args, kwargs | {_METHOD: name})
        if ROUTE.receiver.replaying:
            call = args[0], internals.precision_of(ROUTE.receiver.original_of(args[0])), name
            return reaction or Instead(lambda *_: _call_method(*call, args[1:], kwargs))
        for each in FSDP2.all():  # A capsule's modules have no such method.
            each.fits_in_a_capsule &= each.wrapper() is not args[0] or not torch.is_grad_enabled()
        return reaction

    def shards_reduced(self, args: Any, kwargs: Any) -> Reaction:
        shards = [internals.sharded_parameter(each) for each in args[0]]
        backend = next((each for each in FSDP2.all() if id(shards[0]) in each.network.names), None)
        if backend is None or in_graph_capture():
            return None
        return backend.before_reduction(shards, args[1])


def _call_method(module: nn.Module, policy: Any, name: str, args: Any, kwargs: Any) -> Any:
    """One that `register_fsdp_forward_method` has wrapped, with no gathering."""
    args, kwargs = _cast_inputs(policy, module, args, kwargs)
    result = getattr(type(module), name)(module, *args, **kwargs)
    return _cast_output(policy, module, args, result)


def _cast_inputs(policy: Any, _module: nn.Module, args: Any, kwargs: Any) -> Any:
    return nested.cast_floats(
        (args, kwargs), policy.param_dtype if policy.cast_forward_inputs else None
    )


def _cast_output(policy: Any, _module: nn.Module, _args: Any, output: Any) -> Any:
    return nested.cast_floats(output, policy.output_dtype)
