"""`DistributedDataParallel`: each rank holds the whole model, and gradients are averaged."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradaudit.backends.base.averaging import HOOK_SLOTS
from gradaudit.backends.base.buckets import Buckets
from gradaudit.hooks.events import Reaction
from gradaudit.hooks.route import ROUTE, handle
from gradaudit.measure import measurement
from gradaudit.measure.measurement import Scan, joint_norm, norm_of, norms_of
from gradaudit.measure.transfer import gather
from gradaudit.model.backend import Audits, Backend, CopyOf, WrapperBackend
from gradaudit.model.network import Network, trainable
from gradaudit.tensors.values import real_values
from gradaudit.torch_internals import distributed as internals
from gradaudit.torch_internals.distributed import GradBucket
from gradaudit.torch_internals.tensors import is_dtensor

# Torch's own communication hooks, by the files that hold them.
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks")
_LOCAL_HOOKS = ("post_localSGD_hook", "debugging_hooks")
_UPDATING_HOOKS = ("optimizer_overlap_hooks", "ddp_zero_hook")
# Two updates from one call of the wrapper are not yet a habit of going around it.
_UPDATES_PER_FORWARD = 2


class DDP(WrapperBackend):
    wrapper_name = "DDP"
    meets_peers_when_built = may_be_judged_late = True

    @classmethod
    def claims(cls, module: nn.Module) -> bool:
        return isinstance(module, DistributedDataParallel)

    @classmethod
    def around(cls, wrapper: Any) -> Backend | str:
        if not hasattr(wrapper, "reducer"):
            return "a DDP model that delays every all-reduce is not supported"
        if any(map(is_dtensor, wrapper.parameters())):
            return "DDP over DTensors, without a slice of their mesh, is not supported"
        return cls(wrapper)

    def __init__(self, ddp: DistributedDataParallel) -> None:
        parameters = trainable(ddp.module, ddp.parameters_to_ignore) or trainable(ddp)
        ranks = dist.get_process_group_ranks(ddp.process_group)
        super().__init__(Network([self.root_of(ddp)], parameters), ranks, ddp)
        self.replicas_agree = True
        self.updates_in_backward = any(map(internals.updates_in_backward, ddp.parameters()))
        # With the frozen and the ignored ones. They are held so that their ids stay theirs.
        self._known = {id(each): each for each in ddp.module.parameters()}
        self._buckets = Buckets(self.network)
        self.results: list[Any] = []
        self._complete = False
        self._last_may_be_skipped = bool(getattr(ddp, "skip_all_reduce_unused_params", False))
        self._updates_without_forward = _UPDATES_PER_FORWARD
        self._backward_since_update = self._reduced_since_update = False
        self._averaging = HOOK_SLOTS.take(ddp)
        self._hooks = []
        if self._averaging is None:  # The script's hook has the slot, so each parameter is hooked.
            scan_one = functools.partial(handle, self._scan_parameter)
            self._hooks = [each.register_post_accumulate_grad_hook(scan_one) for each in parameters]
        else:
            self._averaging.watch(self)
            lenient = ddp.find_unused_parameters or ddp.static_graph
            self.needs_every_gradient = not (lenient or internals.delayed_parameters(ddp))
        for hook in internals.script_hooks(ddp):
            self.note_script_hook(hook)

    def root_of(self, ddp: DistributedDataParallel) -> nn.Module:
        root: nn.Module = ddp.module
        return root

    def note_script_hook(self, hook: Callable[..., Any]) -> None:
        source = getattr(inspect.unwrap(hook), "__module__", "").rpartition(".")[2]
        name = getattr(hook, "__qualname__", "")
        self.custom_reduction = source not in _AVERAGING_HOOKS
        self.replicas_agree &= source not in _LOCAL_HOOKS
        self.updates_in_backward |= source in _UPDATING_HOOKS
        if source == "default_hooks" and name.startswith(("fp16", "bf16")):
            self.wire_dtype = torch.half if name.startswith("fp16") else torch.bfloat16

    def trains(self, parameter: Tensor) -> bool:
        return id(parameter) in self._known

    def close(self) -> None:
        super().close()
        if self._averaging is not None:
            self._averaging.watch(None)
        for hook in self._hooks:
            hook.remove()

    def note_forward(self) -> None:
        ddp = self.wrapper()
        if ddp is not None and torch.is_grad_enabled():
            self.syncing = bool(ddp.require_backward_grad_sync)
            self.accumulating = not self.syncing
            self._updates_without_forward = 0
        if self._averaging is not None:  # They would keep buckets that DDP is about to replace.
            self._averaging.finished = []

    def before_backward(self) -> None:
        self._backward_since_update = True
        if self._averaging is not None and self._averaging.viewed:
            self._averaging.before_backward()

    def scan_bucket(self, bucket: GradBucket) -> None:
        if self.peers.joined:
            return
        # An average of finite values is finite. What a script's hook does with them may not be.
        hooked = self._averaging is not None and self._averaging.script_hook is not None
        self.scans.append(self._buckets.scan(bucket, hooked, self.step > 2))
        last = bucket.is_last()
        self._complete |= last or self._last_may_be_skipped
        if last and hooked:
            self.peers.begin_waiting()

    def _scan_parameter(self, parameter: Tensor) -> None:
        if self.syncing and parameter.grad is not None:
            self.scans.append(measurement.scan(parameter.grad, [parameter]))
            self._complete = True

    def has_gradients_to_measure(self) -> bool:
        complete, self._complete = self._complete, False
        self._reduced_since_update |= complete
        return complete

    def has_unmeasured_gradients(self, optimizer: Optimizer) -> bool:
        """The script calls the inner module, so the hook never runs."""
        if not self._backward_since_update:
            return False
        self._updates_without_forward += 1
        habit = self._updates_without_forward > _UPDATES_PER_FORWARD
        self.peers.bypassed = habit and not self._reduced_since_update
        self._backward_since_update = self._reduced_since_update = False
        if not self.peers.bypassed:
            self.replicas_agree &= not self.accumulating  # Under local SGD they part on purpose.
            return False
        parameters = self.network.parameters.values()
        self.scans = [measurement.scan(p.grad, [p]) for p in parameters if p.grad is not None]
        return bool(self.scans)

    def reduced_norms(self, scans: Sequence[Scan], weights_norms: Sequence[Tensor]) -> list[Tensor]:
        results, self.results = self.results, []
        if self.clipping_norms is not None:
            return [norm_of(gather(self.clipping_norms, self.device))]
        if not results:
            return [joint_norm(list(map(real_values, self.network.gradients())), self.device)]
        if not isinstance(results[0], Tensor):
            values = (future.value() for future in results if future.done())
            results = [value[0] if isinstance(value, list) else value for value in values]
        return list(norms_of(list(map(real_values, results))))

    def finish_round(self) -> None:
        super().finish_round()
        self.results = []

    def call_locally(self, copy_of: CopyOf, args: Any, kwargs: Any) -> Any:
        ddp = self.wrapper()
        if not isinstance(ddp, DistributedDataParallel):
            return super().call_locally(copy_of, args, kwargs)
        return internals.forward_without_reducer(copy_of(ddp), args, kwargs)


def built(audits: Audits, args: Any, kwargs: Any) -> Reaction:
    if not audits.expect_wrapper():
        return None
    HOOK_SLOTS.constructor_began()

    def finish(_result: Any, error: BaseException | None) -> None:
        try:
            if error is None:
                audits.audit(args[0])
        finally:
            HOOK_SLOTS.constructor_ended(None if error else args[0])

    return finish


def before_forward(args: Any, kwargs: Any) -> Reaction:
    if not ROUTE.on and internals.has_settled(args[0]):
        return None
    return ROUTE.receiver.wrapper_collectives(args, kwargs)


def joined(has_joined: bool, args: Any, kwargs: Any) -> None:
    ddp = args[0].ddp
    if has_joined and (averaging := HOOK_SLOTS.of(ddp)):
        averaging.divide_by_active_ranks(None)
    for backend in DDP.all():
        if backend.wrapper() is ddp:
            backend.peers.joined = has_joined
