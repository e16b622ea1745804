"""Starting the agent in a process that trains with no wrapper. One that never trains never pays."""

from typing import Any

from torch.utils.data import get_worker_info

from gradaudit.backends import WRAPPER_BACKENDS
from gradaudit.hooks import live
from gradaudit.hooks.events import Reaction, Receiver
from gradaudit.hooks.route import ROUTE
from gradaudit.model.roots import is_training
from gradaudit.options import disabled
from gradaudit.startup.attachment import ATTACHMENT
from gradaudit.torch_internals.distributed import awaits_its_peers, is_one_of_several_ranks

# So many calls of modules are looked at. After them, a process that only infers pays nothing.
_MODULE_CALLS = 16


class WakeOnTraining(Receiver):
    """It looks at the process until an optimizer is built, or a module or a backward trains."""

    def __init__(self) -> None:
        self._calls = 0
        ROUTE.modules = True

    def module_call(self, args: Any, kwargs: Any) -> Reaction:
        if is_training(args[0]) and self._wake():
            return ROUTE.receiver.module_call(args, kwargs)
        self._calls += 1
        ROUTE.modules = self._calls < _MODULE_CALLS
        return None

    def optimizer_changed(self, optimizer: Any) -> None:
        if is_one_of_several_ranks():  # A wrapper may yet come, so it waits for a forward.
            self._calls, ROUTE.modules = 0, not ATTACHMENT.has_wrapper
        else:
            self._wake()

    def before_update(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        return ROUTE.receiver.before_update(optimizer, args, kwargs) if self._wake() else None

    def scale_loss(self, args: Any, kwargs: Any) -> Reaction:
        return ROUTE.receiver.scale_loss(args, kwargs) if self._wake() else None

    def backward(self, args: Any, kwargs: Any) -> Reaction:
        return ROUTE.receiver.backward(args, kwargs) if self._wake() else None

    def _wake(self) -> bool:
        if ATTACHMENT.has_wrapper or disabled() or awaits_its_peers() or get_worker_info():
            return False
        modules = live.modules() if is_one_of_several_ranks() else ()
        if any(backend.claims(each) for each in modules for backend in WRAPPER_BACKENDS):
            ATTACHMENT.note_wrapper()  # `fully_shard` shows only when its module is called.
            return False
        if (agent := ATTACHMENT.start()) is None:
            return False
        agent.discovery.set_automatic(True)
        agent.begin()
        for optimizer in live.optimizers():
            agent.discovery.optimizer_changed(optimizer)
        return True
