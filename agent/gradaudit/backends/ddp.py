"""A DDP model's communication hook: it scans each bucket, then reduces it exactly as DDP would."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from gradaudit.guard import guard
from gradaudit.torch_internals.compiler import never_compile
from gradaudit.torch_internals.distributed import (
    GradBucket,
    delayed_parameters,
    forward_without_reducer,
    script_hooks,
    updates_in_backward,
)
from gradaudit.torch_internals.engine import at_end_of_backward, in_backward
from gradaudit.torch_internals.modes import in_graph_capture
from gradaudit.torch_internals.tensors import storage_key
from gradaudit.values import real_values
from gradaudit.watch.measurement import joint_norm, norm_of, scan
from gradaudit.watch.model import AuditedModel, trainable

ScriptHook = tuple[Any, Callable[..., Future[Tensor]]]

_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks")
_LOCAL_HOOKS = ("post_localSGD_hook", "debugging_hooks")
_UPDATING_HOOKS = ("optimizer_overlap_hooks", "ddp_zero_hook")


class Averaging:
    """DDP's own reduction, bit for bit. It outlives the audit, since a hook cannot be removed.

    The hook returns a finished future and waits for the collectives at the last bucket. A Python
    callback on the real future would run on a Gloo thread, which can abort the process at exit.
    """

    def __init__(self, ddp: DistributedDataParallel) -> None:
        never_compile(Averaging.__call__, nor_callees=True)
        self.group = ddp.process_group
        self.script_hook: ScriptHook | None = None
        self.watcher: DDPModel | None = None
        # Under Join, the collective that counts the ranks still training.
        self.active_ranks: Any = None
        self._size = self.group.size()
        self._always_divides = bool(getattr(ddp, "batched_grad_copy", False))
        self._last_may_be_skipped = bool(getattr(ddp, "skip_all_reduce_unused_params", False))
        self._viewed = list(ddp.module.parameters()) if ddp.gradient_as_bucket_view else []
        self._gradient_storage: dict[int, int] = {}
        self._running: list[Any] = []
        # Held so that a Gloo thread is not the last owner of Python objects.
        self._finished: list[Any] = []

    def before_forward(self, ddp: DistributedDataParallel) -> None:
        self.group, self._size = ddp.process_group, ddp.process_group.size()
        self._finished.clear()
        self.active_ranks = None

    def before_backward(self) -> None:
        if self._viewed and (self._size.bit_count() > 1 or self.active_ranks is not None):
            self._gradient_storage = {
                id(each): storage_key(each.grad) for each in self._viewed if each.grad is not None
            }

    def __call__(self, _state: None, bucket: GradBucket) -> Future[Tensor]:
        watcher = None if in_graph_capture() else self.watcher
        if watcher is not None:
            guard(watcher.scan_bucket, bucket)
        if self.script_hook is None:
            future = self._average(bucket)
        else:
            state, hook = self.script_hook
            future = hook(state, bucket)
        if watcher is not None:
            watcher.results.append(future)
        return future

    def _average(self, bucket: GradBucket) -> Future[Tensor]:
        buffer = bucket.buffer()
        self._scale(bucket, buffer)
        work = self.group.allreduce([buffer])
        self._running.append(work)
        if buffer.is_sparse or bucket.is_last() or not in_backward():
            self._wait()
        elif self._last_may_be_skipped:
            at_end_of_backward(self._wait)
        future: Future[Tensor] = Future(devices=[buffer.device] if buffer.is_cuda else None)
        future.set_result(work.get_future().wait()[0] if buffer.is_sparse else buffer)
        return future

    def _scale(self, bucket: GradBucket, buffer: Tensor) -> None:
        """DDP multiplies a gradient as it copies it in, and divides one that is there already."""
        count = self._size
        if self.active_ranks is not None:
            count = int(self.active_ranks.get_future().wait()[0].item())
        if buffer.is_sparse or self._always_divides:
            buffer.div_(count)
        elif not self._gradient_storage:
            buffer.mul_(1 / count)
        else:
            here = storage_key(buffer)
            for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
                if self._gradient_storage.get(id(parameter)) == here:
                    gradient.div_(count)
                else:
                    gradient.mul_(1 / count)

    def _wait(self) -> None:
        running, self._running = self._running, []
        self._finished = self._finished[-64:] + running
        if self.watcher is not None:
            self.watcher.pulse.begin_waiting()
        for work in running:
            work.wait()
        if self.watcher is not None:
            self.watcher.pulse.end_waiting()


class DDPModel(AuditedModel):
    def __init__(
        self,
        ddp: DistributedDataParallel,
        averaging: Averaging | None,
        ordinal: Callable[[str], int],
        compared: Callable[[str], bool],
    ) -> None:
        """Without `averaging` the script's hook has the slot, and each parameter is hooked."""
        parameters = trainable(ddp.module, ddp.parameters_to_ignore)
        delayed = delayed_parameters(ddp)
        ranks = dist.get_process_group_ranks(ddp.process_group)
        super().__init__(ddp, ddp.module, parameters or trainable(ddp), ranks, ordinal, compared)
        self.averaging = averaging
        self.results: list[Future[Tensor]] = []
        self.needs_every_gradient = not (ddp.find_unused_parameters or ddp.static_graph or delayed)
        self.updates_in_backward = any(map(updates_in_backward, ddp.parameters()))
        self._complete = False
        self._last_may_be_skipped = bool(getattr(ddp, "skip_all_reduce_unused_params", False))
        self._wire_dtype: torch.dtype | None = None
        self._handles = []
        if averaging is None:
            self.needs_every_gradient = False
            scan_one = functools.partial(guard, self._scan_parameter)
            self._handles = [
                p.register_post_accumulate_grad_hook(scan_one) for p in parameters.values()
            ]
        else:
            averaging.watcher = self
        for hook in script_hooks(ddp):
            self.note_script_hook(hook)

    def note_script_hook(self, hook: Callable[..., Any]) -> None:
        source = getattr(inspect.unwrap(hook), "__module__", "").rpartition(".")[2]
        name = getattr(hook, "__qualname__", "")
        self.pulse.model.custom_reduction = source not in _AVERAGING_HOOKS
        self.compare_weights &= source not in _LOCAL_HOOKS
        self.updates_in_backward |= source in _UPDATING_HOOKS
        if source == "default_hooks" and name.startswith(("fp16", "bf16")):
            self._wire_dtype = torch.half if name.startswith("fp16") else torch.bfloat16

    def close(self) -> None:
        if self.averaging is not None:
            self.averaging.watcher = None
        for handle in self._handles:
            handle.remove()

    def note_forward(self) -> None:
        ddp = self.wrapper()
        if ddp is not None and torch.is_grad_enabled():
            self.syncing = bool(ddp.require_backward_grad_sync)
            self.accumulating = not self.syncing

    def note_joined_round(self) -> None:
        self.results.clear()
        super().note_joined_round()

    def scan_bucket(self, bucket: GradBucket) -> None:
        if self.pulse.joined:
            return
        # An average of finite values is finite. What a script's hook does with them may not be.
        hooked = self.averaging is not None and self.averaging.script_hook is not None
        self.parts.append(scan(bucket.buffer(), bucket.parameters(), exactly=hooked))
        last = bucket.is_last()
        self._complete |= last or self._last_may_be_skipped
        if last:
            self.pulse.begin_waiting()

    def _scan_parameter(self, parameter: Tensor) -> None:
        if self.syncing and parameter.grad is not None:
            self.parts.append(scan(parameter.grad, [parameter]))
            self._complete = True

    def before_backward(self) -> None:
        if self.averaging is not None:
            self.averaging.before_backward()

    def reduced(self) -> bool:
        complete, self._complete = self._complete, False
        return complete

    def reduced_norms(self, weights_norms: Sequence[Tensor]) -> list[Tensor]:
        results, self.results = self.results, []
        if results:
            values = (future.value() for future in results if future.done())
            tensors = (value[0] if isinstance(value, list) else value for value in values)
            return [norm_of(real_values(each)) for each in tensors]
        gradients = (each.grad for each in self.parameters.values() if each.grad is not None)
        return [joint_norm([real_values(each) for each in gradients], self.device)]

    def wire_dtype(self) -> torch.dtype | None:
        return self._wire_dtype

    def call_locally(self, args: Any, kwargs: Any) -> Any:
        ddp = self.wrapper()
        if not isinstance(ddp, DistributedDataParallel):
            return self.root(*args, **kwargs)
        return forward_without_reducer(ddp, args, kwargs)
