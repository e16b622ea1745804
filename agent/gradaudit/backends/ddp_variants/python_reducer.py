"""`optimize_ddp = "python_reducer"`: a hook of DDP's reduces each gradient as it is accumulated.

Compiled autograd takes those hooks into its graph, where no local gradient can be read. Every rank
then replays a faulty step, and only its own replay makes it an origin.
"""

import functools
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from gradaudit.backends.ddp import DDP
from gradaudit.hooks.events import Reaction
from gradaudit.hooks.patching import demand
from gradaudit.hooks.route import ROUTE, handle
from gradaudit.torch_internals import ddp_variants as internals
from gradaudit.torch_internals.compiler import compiled_inside
from gradaudit.torch_internals.distributed import uses_python_reducer
from gradaudit.torch_internals.tensors import gradient_stamps


class PythonReducer(DDP):
    fits = staticmethod(uses_python_reducer)
    may_be_judged_late = False

    def __init__(self, ddp: DistributedDataParallel) -> None:
        super().__init__(ddp)
        self.needs_every_gradient = False
        self._before: list[int] = []
        scan = functools.partial(handle, self._scan_parameter)

        def before_reduction(parameter: Tensor) -> None:
            if not is_dynamo_compiling():
                scan(parameter)

        for each in self._hooks:
            each.remove()
        parameters = self.network.parameters.values()
        self._hooks = [internals.hook_before_the_others(p, before_reduction) for p in parameters]
        demand("Python reducer")

    def _gradient_stamps(self) -> list[int]:
        return gradient_stamps(list(self.network.parameters.values()))

    def before_backward(self) -> None:
        super().before_backward()
        self._before = self._gradient_stamps()
        if (ddp := self.wrapper()) is not None:  # Its hooks ask only now.
            self.syncing = bool(ddp.require_backward_grad_sync)
            self.accumulating = not self.syncing

    def has_gradients_to_measure(self) -> bool:
        unseen = self.syncing and not self.scans and self._gradient_stamps() != self._before
        self.values_cross_ranks = self.replays_on_every_rank = unseen
        if unseen:
            trained = (each for each in self.network.parameters.values() if each.grad is not None)
            for each in trained:
                self._scan_parameter(each)
        return super().has_gradients_to_measure()


def compiled_call(args: Any, kwargs: Any) -> Reaction:
    """The compiler takes this wrapper's `forward` into its graph, so that is never intercepted."""
    inner = compiled_inside(args[0])
    if ROUTE.receiver.replaying or not isinstance(inner, DistributedDataParallel):
        return None
    if not uses_python_reducer(inner):
        return None
    return ROUTE.receiver.model_call((inner, *args[1:]), kwargs)
