"""DDP's one communication hook: it shows each bucket to a watcher, then reduces it as DDP would."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from gradaudit.hooks.captures import in_graph_capture
from gradaudit.hooks.events import Instead, Reaction
from gradaudit.hooks.patching import demand
from gradaudit.hooks.route import handle
from gradaudit.ranks.peers import PeerState
from gradaudit.torch_internals.compiler import never_compile
from gradaudit.torch_internals.distributed import (
    GradBucket,
    builtin_hook,
    divides_by_active_ranks,
    register_comm_hook,
)
from gradaudit.torch_internals.engine import at_end_of_backward, running_backward
from gradaudit.torch_internals.tensors import storage_key

# A hook's state, and the hook.
ScriptHook = tuple[Any, Callable[..., Future[Tensor]]]


class BucketWatcher(Protocol):
    peers: PeerState

    # For each bucket: the tensor that will hold its average, or the future of a script's hook.
    results: list[Any]

    def scan_bucket(self, bucket: GradBucket) -> None: ...
    def note_script_hook(self, hook: Callable[..., Any]) -> None: ...


class Averaging:
    """DDP's own reduction, bit for bit. It outlives the audit, since a hook cannot be removed.

    The hook returns a finished future and waits for the collectives at the last bucket. A Python
    callback on the real future would run on a Gloo thread, which can abort the process at exit.
    """

    def __init__(self, ddp: DistributedDataParallel) -> None:
        never_compile(Averaging.__call__, nor_callees=True)
        self._ddp = weakref.ref(ddp)
        self._group = ddp.process_group
        self.script_hook: ScriptHook | None = None
        self.watcher: BucketWatcher | None = None
        # Under Join, the collective that counts the ranks still training.
        self.active_ranks: Any = None
        self._always_divides = bool(getattr(ddp, "batched_grad_copy", False))
        self._last_may_be_skipped = bool(getattr(ddp, "skip_all_reduce_unused_params", False))
        self.viewed = list(ddp.module.parameters()) if ddp.gradient_as_bucket_view else []
        self._gradient_storage: dict[int, int] = {}
        self._running: list[Any] = []
        # Held so that a Gloo thread is not the last owner of Python objects.
        self.finished: list[Any] = []

    def take_script_hook(self, script_hook: ScriptHook) -> None:
        self.script_hook = script_hook
        if self.watcher is not None:
            self.watcher.note_script_hook(script_hook[1])

    def divide_by_active_ranks(self, counting: Any) -> None:
        self.active_ranks = counting

    def watch(self, watcher: BucketWatcher | None) -> None:
        self.watcher = watcher

    def before_backward(self) -> None:
        """Needed only where gradients are `viewed`."""
        if self._group.size().bit_count() > 1 or self.active_ranks is not None:
            self._gradient_storage = {
                id(each): storage_key(each.grad) for each in self.viewed if each.grad is not None
            }

    def __call__(self, _state: None, bucket: GradBucket) -> Future[Tensor]:
        watcher = None if in_graph_capture() else self.watcher
        if watcher is not None:
            handle(watcher.scan_bucket, bucket)
        result: Any
        if self.script_hook is not None:
            state, hook = self.script_hook
            result = future = hook(state, bucket)
        else:
            result = self._average(bucket)
            future = Future(devices=None if result.is_cpu else [result.device])
            future.set_result(result)
        if watcher is not None and not watcher.peers.joined:
            watcher.results.append(result)
        return future

    def _average(self, bucket: GradBucket) -> Tensor:
        buffer: Tensor = bucket.buffer()
        if (ddp := self._ddp()) is not None:
            self._group = ddp.process_group
        count = self._group.size()
        if self.active_ranks is not None:
            count = int(self.active_ranks.get_future().wait()[0].item())
        if count > 1:
            self.scale(bucket, buffer, count)
        work = self._group.allreduce([buffer])
        self._running.append(work)
        if buffer.is_sparse or bucket.is_last() or running_backward() == -1:
            self._wait()
        elif self._last_may_be_skipped:
            at_end_of_backward(self._wait)
        return work.get_future().wait()[0] if buffer.is_sparse else buffer

    def scale(self, bucket: GradBucket, buffer: Tensor, count: int) -> None:
        """DDP multiplies a gradient as it copies it in, and divides one that is there already."""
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
        self.finished = self.finished[-64:] + running
        if self.watcher is not None:
            self.watcher.peers.begin_waiting()
        for work in running:
            work.wait()
        if self.watcher is not None:
            self.watcher.peers.waiting_since = None


class HookSlots:
    """The agent takes each model's one slot, and calls the script's hook from it."""

    def __init__(self) -> None:
        self._averagings: weakref.WeakKeyDictionary[nn.Module, Averaging] = (
            weakref.WeakKeyDictionary()
        )
        # While a DDP constructor runs: the hook that it registered for itself.
        self._constructor_hooks: list[ScriptHook] | None = None

    def join_began(self, args: Any, kwargs: Any) -> None:
        demand("Join")

    def of(self, ddp: object) -> Averaging | None:
        return self._averagings.get(ddp) if isinstance(ddp, DistributedDataParallel) else None

    def take(self, ddp: DistributedDataParallel) -> Averaging | None:
        """None if the script's hook has the slot already."""
        if ddp not in self._averagings:
            averaging = Averaging(ddp)
            hooks, self._constructor_hooks = self._constructor_hooks, None
            if hooks:
                averaging.take_script_hook(hooks[0])
            try:
                register_comm_hook(ddp, averaging)
            except RuntimeError:
                return None
            self._averagings[ddp] = averaging
        return self._averagings[ddp]

    def constructor_began(self) -> None:
        self._constructor_hooks = []

    def constructor_ended(self, built: DistributedDataParallel | None) -> None:
        """A model that is not audited after all gets its own hook back."""
        hooks, self._constructor_hooks = self._constructor_hooks, None
        if hooks and built is not None:
            register_comm_hook(built, hooks[0][1], hooks[0][0])

    def hook_registered(self, args: Any, kwargs: Any) -> Reaction:
        named = dict(zip(("reducer", "state", "comm_hook"), args, strict=False)) | kwargs
        return self._compose(named["reducer"], (named["state"], named["comm_hook"]))

    def builtin_hook_registered(self, args: Any, kwargs: Any) -> Reaction:
        hook = builtin_hook(args[1])
        ddp = self._owner_of(args[0])
        return None if ddp is None else self._compose(args[0], (ddp.process_group, hook))

    def join_notified(self, args: Any, kwargs: Any) -> Reaction:
        ddp = args[0] if args else kwargs["joinable"]
        if (averaging := self.of(ddp)) is None or not divides_by_active_ranks(ddp):
            return None
        return lambda work, _error: averaging.divide_by_active_ranks(work)

    def _owner_of(self, reducer: Any) -> Any:
        return next((ddp for ddp in self._averagings if ddp.reducer is reducer), None)

    def _compose(self, reducer: Any, script_hook: ScriptHook) -> Reaction:
        if self._constructor_hooks is not None:
            self._constructor_hooks.append(script_hook)
            return Instead(lambda *_: None)
        averaging = self.of(self._owner_of(reducer))
        if averaging is None or averaging.script_hook is not None:
            return None  # A second registration gets PyTorch's own error.
        averaging.take_script_hook(script_hook)
        return Instead(lambda *_: None)


HOOK_SLOTS = HookSlots()
