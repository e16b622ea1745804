"""Putting the agent into a process. `uninstall` takes it out again."""

import os

import torch

from gradaudit import torch_internals
from gradaudit.backends import WRAPPER_BACKENDS
from gradaudit.hooks import loop_patches, patching
from gradaudit.notices import decline
from gradaudit.ranks import meetings
from gradaudit.ranks.collectives import COLLECTIVES
from gradaudit.startup.attachment import ATTACHMENT
from gradaudit.startup.early_waits import START_UP
from gradaudit.startup.waking import WakeOnTraining

_installed: list[bool] = []


def install(*, automatic: bool) -> None:
    """With `automatic`, every model that trains from now on is audited."""
    if not torch_internals.has(torch_internals.WATCH):
        decline(f"torch {torch.__version__} lacks what {torch_internals.WATCH} needs")
        return
    if not _installed:
        try:
            _patch()
        except Exception:
            uninstall()
            raise
    if automatic and not ATTACHMENT.automatic:
        ATTACHMENT.audit_everything(until_awake=WakeOnTraining())


def uninstall() -> None:
    ATTACHMENT.reset()
    patching.uninstall()


def _patch() -> None:
    loop_patches.install()
    _installed.append(True)
    patching.on_uninstall(_installed.clear)
    if torch.distributed.is_available() and torch_internals.has(torch_internals.DISTRIBUTED):
        COLLECTIVES.patch()
        meetings.patch()
        START_UP.patch()
        for backend in WRAPPER_BACKENDS:
            backend.patch(ATTACHMENT)


os.register_at_fork(after_in_child=ATTACHMENT.forked)
