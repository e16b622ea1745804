"""Optimizers that step in another thread than the one that is audited, while that one trains.

No step of theirs is recorded. Their weights are checked, so that a NaN there is not passed over.
"""

import math
import threading

import torch
from torch.optim import Optimizer

from gradaudit import sites
from gradaudit.hooks.live import parameters_of
from gradaudit.measure.measurement import joint_norm
from gradaudit.measure.transfer import Transfer
from gradaudit.notices import decline, mention
from gradaudit.record.held_values import is_plain
from gradaudit.sites import Stack


class OtherThreads:
    def __init__(self) -> None:
        # By thread: the norm of the weights after its latest update, and where that was.
        self._latest: dict[int, tuple[Transfer, Stack]] = {}
        self._has_said = False

    def after_update(self, optimizer: Optimizer) -> None:
        if not self._has_said:
            self._has_said = True
            mention("several threads train at once; but for the first, only weights are checked")
        self._judge(threading.get_ident())
        if weights := [each for each in parameters_of(optimizer) if is_plain(each)]:
            with torch.no_grad():
                norm = joint_norm(weights, device := weights[0].device)
            self._latest[threading.get_ident()] = (
                Transfer([norm], (), device),
                sites.current_stack(),
            )

    def close(self) -> None:
        for thread in list(self._latest):
            self._judge(thread)

    def _judge(self, thread: int) -> None:
        if (latest := self._latest.pop(thread, None)) and math.isnan(latest[0].read()[0][0]):
            line = sites.short(sites.user_line(latest[1]))
            decline(f"the update at {line} has left NaN in weights, in a thread not audited")
