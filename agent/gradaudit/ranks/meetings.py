"""Functions of `torch.distributed` that wait for peers inside C++, where no `Work` shows it."""

import threading
import time
from typing import Any

import torch.distributed as dist

from gradaudit.hooks.events import Reaction
from gradaudit.ranks.collectives import COLLECTIVES, Transfer


def waiting(args: Any, kwargs: Any) -> Reaction:
    return _note_failure


def _note_failure(_result: Any, error: BaseException | None) -> None:
    """Without this, a wait that has failed would pass for one that has ended well."""
    if error is not None and COLLECTIVES.observer is not None:
        COLLECTIVES.observer.failed(error)


def meeting(op: str, args: Any, kwargs: Any) -> Reaction:
    """These wait for all ranks, and the Flight Recorder has no entry for them."""
    own = op == "monitored_barrier" and (kwargs.get("group") or next(iter(args), None))
    if (group := own or dist.group.WORLD) is None or kwargs.get("use_local_synchronization"):
        return None
    thread, name = threading.get_ident(), getattr(group, "group_name", "")
    COLLECTIVES.blocked[thread] = (Transfer(op, name, None), time.monotonic())

    def finish(result: Any, error: BaseException | None) -> None:
        COLLECTIVES.blocked.pop(thread, None)
        _note_failure(result, error)

    return finish
