"""What the handlers of forward, backward and update share."""

from typing import NamedTuple

from gradaudit import torch_internals
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.dispatch import Detectors
from gradaudit.guard import is_out_of_memory
from gradaudit.hooks.events import Receiver
from gradaudit.loop.deep_audits import DeepAudits
from gradaudit.loop.discovery import Discovery
from gradaudit.loop.training_thread import TrainingThread
from gradaudit.loop.verdicts import Verdicts
from gradaudit.policy import Policy


class Parts(NamedTuple):
    context: Context
    detectors: Detectors
    policy: Policy
    deep: DeepAudits
    thread: TrainingThread
    discovery: Discovery
    verdicts: Verdicts


class Handlers(Receiver):
    def __init__(self, parts: Parts) -> None:
        self._context, self._detectors, self._policy, self._deep = parts[:4]
        self._thread, self._discovery, self._verdicts = parts[4:]
        self._models, self._recorder = self._context.models, self._context.recorder
        self._log, self._followers = self._recorder.log, self._detectors.followers
        self._records = torch_internals.has(torch_internals.REPLAY)

    def _make_room(self, error: BaseException) -> None:
        """A script that runs out of memory may try a smaller batch, and needs all of it."""
        if is_out_of_memory(error):
            self._deep.put_off()
            self._log.let_go_of_tensors()
            self._log.unreduced.clear()
