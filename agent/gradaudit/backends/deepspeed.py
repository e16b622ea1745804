"""DeepSpeed's engine, with ZeRO stages 0 to 3. A step is measured just before its update.

The engine reduces and frees gradients inside backward, so a hook reads each as it is made.
"""

import functools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradaudit.backends.base.sharded import Sharded
from gradaudit.deadline import ReplayStopped
from gradaudit.hooks.events import Instead, Reaction
from gradaudit.hooks.route import ROUTE, handle
from gradaudit.measure import measurement
from gradaudit.measure.measurement import NotFinite, Scan, all_norms
from gradaudit.measure.transfer import gather
from gradaudit.model.backend import Audits, Backend, CopyOf
from gradaudit.model.network import Network, trainable
from gradaudit.model.shards import ShardedWeight, piece_lengths
from gradaudit.tensors import nested
from gradaudit.tensors.values import is_finite
from gradaudit.torch_internals import deepspeed as internals
from gradaudit.torch_internals.modules import parameter_table


class DeepSpeed(Sharded):
    wrapper_name = "DeepSpeed"
    may_be_bypassed = True
    fits_in_a_capsule = False
    own_part = staticmethod(internals.own_partition)

    @classmethod
    def claims(cls, module: nn.Module) -> bool:
        engines = sys.modules.get(internals.ENGINE_MODULE)
        return isinstance(module, getattr(engines, "DeepSpeedEngine", ()))

    @classmethod
    def around(cls, wrapper: Any) -> Backend | str:
        if not hasattr(wrapper, internals.UPDATE):
            return "this release of DeepSpeed is not supported"
        if feature := internals.feature_beyond_zero(wrapper):
            return f"DeepSpeed with {feature} is not supported"
        return cls(wrapper)

    def __init__(self, engine: Any) -> None:
        network = Network(
            [engine.module], trainable(engine.module) if internals.trains(engine) else ()
        )
        super().__init__(network, range(dist.get_world_size()), engine, engine.device)
        self.shards_weights = engine.zero_optimization_partition_weights()
        self._holders = _holders_of_partitioned(network) if self.shards_weights else {}
        alone = [dist.get_rank()]
        self.sit_among(*((self.ranks, alone) if self.shards_weights else (alone, self.ranks)))
        self.replicas_agree &= not internals.updates_replicas_apart(engine)
        self._measured: Sequence[Scan] = ()
        # Set while the optimizer is made to refuse its update.
        self.restore_optimizer: Callable[[], None] | None = None
        self.has_refused = False
        self._hooks = [
            each.register_hook(_hook(functools.partial(self._scan, each)))
            for each in network.parameters.values()
        ]
        self.accumulating = True

    def close(self) -> None:
        super().close()
        if self.has_refused and (engine := self.wrapper()) is not None:
            internals.forget_overflow(engine)
        for hook in self._hooks:
            hook.remove()

    def _scan(self, parameter: Tensor, gradient: Tensor) -> None:
        """The gradient will be gone, so it must be known now whether a norm has only overflowed."""
        scan = measurement.scan(gradient, [parameter], exactly=not gradient.is_cpu)
        if scan.largest is None and not math.isfinite(scan.norms[0].item()):
            scan = measurement.scan(gradient, [parameter])
        self.scans.append(Scan(*scan[:2], scan.norms[0]) if scan.largest is None else scan)

    def audits_deeply(self) -> bool:
        return not self.shards_weights

    def has_gradients_to_measure(self) -> bool:
        return False

    def finish_round(self) -> None:
        super().finish_round()
        self._measured = ()

    def take_scans(self) -> list[Scan]:
        self._measured = scans = super().take_scans()
        return scans

    def share_of_squares(self) -> Tensor:
        """The reduced gradient is the optimizer's own affair, so this is the local ones' mean."""
        norms = gather(all_norms(self._measured), self.device)
        return norms.square().sum() / len(self.ranks)

    def agree(self, seen: NotFinite, reduced_norm: float | None) -> NotFinite:
        if reduced_norm is not None and not is_finite(self._reduced_norm):
            largest = [each.largest for each in self._measured if each.largest is not None]
            seen = seen._replace(gradient=not is_finite(gather(largest, self.device)))
        return super().agree(seen, reduced_norm)

    def own_loss_scale(self) -> Tensor | None:
        scale = internals.loss_scale(self.wrapper())
        return None if scale is None else torch.tensor(scale, device=self.device)

    def drop_update(self) -> bool:
        if self.restore_optimizer is None:
            self.restore_optimizer = internals.refuse_update(self.wrapper())
        return True

    def sharded_weights(self) -> list[ShardedWeight]:
        return [_describe(*each) for each in self._holders.items()]

    def borrow(self, number: int) -> Tensor:
        if reason := internals.why_not_lent(self.wrapper()):
            raise ReplayStopped(reason)
        return super().borrow(number)

    def prepare_replay(self, copy_of: CopyOf) -> None:
        for module in self.network.modules():
            internals.remove_engine_hooks(copy_of(module))

    def call_locally(self, copy_of: CopyOf, args: Any, kwargs: Any) -> Any:
        engine: Any = self.wrapper()
        if engine.fp16_auto_cast():
            args = nested.cast_floats(args, torch.half)
        with internals.autocast_of(engine):
            return super().call_locally(copy_of, args, kwargs)


def _holders_of_partitioned(network: Network) -> dict[Tensor, list[tuple[nn.Module, str]]]:
    holders = defaultdict(list)
    for module in network.modules():
        for name, each in parameter_table(module).items():
            if each is not None and internals.is_partitioned(each):
                holders[each].append((module, name))
    return holders


def _describe(parameter: Any, holders: list[tuple[nn.Module, str]]) -> ShardedWeight:
    shard = parameter.ds_tensor.detach()
    ranks = dist.get_process_group_ranks(parameter.ds_process_group)
    lengths = piece_lengths(ranks, parameter.ds_tensor.ds_numel, 0, parameter.ds_numel)
    own = shard[: lengths[dist.get_rank()]]
    return ShardedWeight(
        parameter, parameter, holders, parameter.ds_shape, parameter.dtype, own, lengths
    )


def _hook(scan: Any) -> Any:
    def hook(gradient: Tensor | None) -> None:
        if gradient is not None and not ROUTE.receiver.replaying:
            handle(scan, gradient)

    return hook


def _backend_of(engine: object) -> DeepSpeed | None:
    return next((each for each in DeepSpeed.all() if each.wrapper() is engine), None)


def built(audits: Audits, args: Any, kwargs: Any) -> Reaction:
    if not audits.expect_wrapper():
        return None

    def finish(_result: Any, error: BaseException | None) -> None:
        if error is None and internals.trains(args[0]):
            audits.audit(args[0])
        elif error is None:
            DeepSpeed.note_frozen(args[0])

    return finish


def backward(args: Any, kwargs: Any) -> Reaction:
    """In the log it is the backward of the loss as it was given, before any scaling."""
    if (backend := _backend_of(args[0])) is None:
        return None
    loss = args[1] if len(args) > 1 else kwargs["loss"]
    retain = kwargs.get("retain_graph", args[2] if len(args) > 2 else False)
    if ROUTE.receiver.replaying:
        return Instead(lambda *_: torch.autograd.backward(loss, retain_graph=retain))
    divides = kwargs.get("scale_wrt_gas", args[3] if len(args) > 3 else True)
    backend.loss_factor = 1 / args[0].gradient_accumulation_steps() if divides else 1.0
    scaled = internals.loss_scale(args[0]) is not None and scale((args[0], loss), {})
    if callable(scaled):  # The record keeps the loss, since no scale explains one that is NaN.
        scaled(loss, None)
    return ROUTE.receiver.backward((loss,), {"retain_graph": retain})


def scale(args: Any, kwargs: Any) -> Reaction:
    """The script scales the loss and calls its `backward` itself."""
    scaler = SimpleNamespace(is_enabled=lambda: _backend_of(args[0]) is not None)
    return ROUTE.receiver.scale_loss((scaler, args[1] if len(args) > 1 else kwargs["loss"]), {})


def update(args: Any, kwargs: Any) -> Reaction:
    if (backend := _backend_of(args[0])) is None:
        return None
    if backend.has_refused:
        internals.forget_overflow(args[0])
    inner = ROUTE.receiver.wrapper_update(args[0], args[0].basic_optimizer)

    def finish(result: Any, error: BaseException | None) -> None:
        restore, backend.restore_optimizer = backend.restore_optimizer, None
        backend.has_refused = restore is not None
        if restore is not None:
            restore()
        if inner is not None:
            inner(result, error)

    return finish
