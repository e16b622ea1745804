"""Learn which rank, step and line broke a PyTorch job.

Importing this package patches nothing and does not import torch.
"""

from typing import TYPE_CHECKING, Any

from gradaudit.stopping import TrainingStopped

if TYPE_CHECKING:
    from torch import nn

    from gradaudit.startup.handle import Handle

__all__ = ["TrainingStopped", "attach", "set_step"]


def attach(model: "nn.Module", **options: Any) -> "Handle":
    """Audit a model in a notebook, or in a script that was launched without the wrapper.

    On several ranks, each passes its DDP or `fully_shard` model.
    Options override the `GRADAUDIT_*` variables, and hold for all
    models of the process. A later call changes only those that it names.
    """
    from gradaudit.startup import handle

    return handle.attach(model, options)


def set_step(step: int) -> None:
    """Give the script's own number for the current step. Optimizer steps count on from it."""
    from gradaudit.model.user_steps import USER_STEPS

    USER_STEPS.set(int(step))
