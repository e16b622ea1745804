"""What the Flight Recorder lacks: Gloo's `send` and `recv`, failures, and a record after death."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradaudit.guard import guard
from gradaudit.hooks.route import ROUTE
from gradaudit.run_dir.launch import Launch
from gradaudit.torch_internals import collectives as internals
from gradaudit.torch_internals.compiler import never_compile
from gradaudit.torch_internals.tensors import reserve_storage_key, storage_key

# In these, the first argument or the second has one size and dtype on all ranks.
_MATCHING_ARGUMENT = {"all_reduce": 0, "broadcast": 0, "reduce": 0, "all_gather": 1}
_REMEMBERED_STORAGES = 1024
_OF_TORCH = ("torch._C._distributed_c10d", "torch.distributed.distributed_c10d")


class Transfer(NamedTuple):
    op: str
    group: str
    # By its place in the group. None for a `recv` from any rank.
    peer: int | None


class Observer(Protocol):
    def entered(self, group: str, number: int, op: str, values: int, dtype: object) -> None: ...
    def failed(self, error: BaseException) -> None: ...


class Collectives:
    def __init__(self) -> None:
        self.observer: Observer | None = None
        # By thread: the transfer that it waits for, and since when.
        self.blocked: dict[int, tuple[Transfer, float]] = {}
        self._transfers: weakref.WeakKeyDictionary[Any, Transfer] = weakref.WeakKeyDictionary()
        self._any_transfer = False
        # The latest storages that a `recv` has filled, each with what keeps that key its own.
        self.received: dict[int, object] = {}
        # By group: how many of its numbers went to transfers, which only two ranks count.
        self._numbers_taken: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def collective(self, op: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.observer is not None and not ROUTE.receiver.replaying:
            guard(self._note, self.observer, op, args)
        return call(*args, **kwargs)

    def _note(self, observer: Observer, op: str, args: Any) -> None:
        group, values, dtype = args[0], -1, None
        if (number := self._count(group)) is None:
            return
        if self._any_transfer:
            number -= self._numbers_taken.get(group, 0)
        if (position := _MATCHING_ARGUMENT.get(op, len(args)) + 1) < len(args):
            given = args[position]
            tensor = given[0] if type(given) is list and given else given
            # NCCL can gather tensors of different sizes.
            if isinstance(tensor, Tensor) and (op != "all_gather" or tensor.is_cpu):
                values, dtype = tensor.numel(), tensor.dtype
        observer.entered(group.group_name, number + 1, op, values, dtype)

    def _count(self, group: Any) -> int | None:
        try:
            return internals.collectives_so_far(group) if group.group_name else None
        except RuntimeError:  # Only some back ends keep a count, and only some groups have a name.
            return None

    def transfer(self, method: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        before = guard(self._count, args[0])
        work = call(*args, **kwargs)
        if method != "send":
            guard(self._note_received, args[1] if len(args) > 1 else kwargs["tensors"])
        if before is not None:
            guard(self._note_transfer, method, args, work, before)
        return work

    def _note_received(self, tensors: Iterable[Tensor]) -> None:
        for each in tensors:
            if each.is_floating_point():
                self.received.pop(key := storage_key(each), None)
                self.received[key] = reserve_storage_key(each)
        while len(self.received) > _REMEMBERED_STORAGES:
            del self.received[next(iter(self.received))]

    def _note_transfer(self, method: str, args: Any, work: Any, before: int) -> None:
        group, self._any_transfer = args[0], True
        taken = (self._count(group) or before) - before
        self._numbers_taken[group] = self._numbers_taken.get(group, 0) + taken
        if work is not None:
            peer = args[2] if len(args) > 2 and method != "recv_anysource" else None
            self._transfers[work] = Transfer(method[:4], group.group_name, peer)

    def wait(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        transfer = guard(self._transfers.get, args[0]) if self._any_transfer else None
        if transfer is not None:
            self.blocked[threading.get_ident()] = (transfer, time.monotonic())
        try:
            return call(*args, **kwargs)
        except RuntimeError as error:
            if self.observer is not None:
                guard(self.observer.failed, error)
            raise
        finally:
            if transfer is not None:
                self.blocked.pop(threading.get_ident(), None)


def through(handler: Callable[[Any, Any, Any], Any], original: Callable[..., Any]) -> Any:
    """Wrap a method of C++. Leaner than `around`: a step may make hundreds of small collectives."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        # pybind11 takes this for an override in a Python subclass, and would call it without end,
        # unless the calling frame has the method's name.
        if is_dynamo_compiling() or type(self).__module__ not in _OF_TORCH:
            return original(self, *args, **kwargs)
        return handler(original, (self, *args), kwargs)

    method.__code__ = method.__code__.replace(co_name=original.__name__)
    method.__name__, method.__doc__ = original.__name__, original.__doc__
    never_compile(method, nor_callees=True)
    return method


_closed: "weakref.WeakSet[Any]" = weakref.WeakSet()


def launcher_closing(args: Any, _kwargs: Any) -> None:
    """Only torchrun learns a rank's signal. Those that it is about to end are no cause."""
    if args[0] not in _closed and (launch := Launch.from_env()):
        _closed.add(args[0])
        for pid, status in internals.ended_ranks(args[0]).items():
            launch.note_exit(pid, status)


COLLECTIVES = Collectives()
os.register_at_fork(after_in_child=lambda: setattr(COLLECTIVES, "observer", None))
