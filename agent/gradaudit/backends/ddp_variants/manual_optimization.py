"""Lightning's manual optimization: DDP's forward is the whole step, with backwards and updates.

That call is the script's loop and no model's, so its modules are intercepted as with no wrapper.
"""

from typing import Any

from torch.nn.parallel import DistributedDataParallel

from gradaudit.backends.ddp import DDP
from gradaudit.hooks.events import Instead, Reaction
from gradaudit.hooks.patching import demand
from gradaudit.torch_internals import ddp_variants as internals


class ManualOptimization(DDP):
    wrapper_runs_the_loop = True

    @staticmethod
    def fits(ddp: DistributedDataParallel) -> bool:
        return getattr(ddp.module, "automatic_optimization", None) is False

    def __init__(self, ddp: DistributedDataParallel) -> None:
        super().__init__(ddp)
        demand("manual optimization")

    def before_backward(self) -> None:
        """`manual_backward` asks only now whether to reduce."""
        super().before_backward()
        if (ddp := self.wrapper()) is not None:
            self.syncing = bool(ddp.require_backward_grad_sync)
            self.accumulating = not self.syncing


def module_run(args: Any, kwargs: Any) -> Reaction:
    if not ManualOptimization.fits(args[0]):
        return None
    return Instead(
        lambda _, args, kwargs: internals.run_module_unintercepted(args[0], args[1:], kwargs)
    )
