"""A model's progress: written by the training thread, read by the reporter's."""

import time
from collections import deque
from typing import NamedTuple, TypeVar

from gradaudit.ranks.peers import PeerState
from gradaudit_protos.v1.ingest_pb2 import (
    BatchDigest,
    LayerHistory,
    Model,
    Progress,
    SliceDigests,
    WeightDigests,
)

T = TypeVar("T")

_MAX_ROUNDS = 4096


class Round(NamedTuple):
    number: int
    local_norm: float
    reduced_norm: float
    weight_digest: int
    step: int = 0
    collectives: int = 0


class ModelProgress:
    def __init__(self, model: Model, peers: PeerState, first_round: int = 0) -> None:
        self.model = model
        self.peers = peers
        self.step = 0
        self.round = self.first_round = first_round
        self.global_step: int | None = None
        self.loss_scale = 0.0
        # The script has dropped the model, or ended its audit.
        self.removed = False
        self.skipped_backward_step: int | None = None
        self.round_began = time.monotonic()
        self.overwritten = 0
        self.parameter_digests: deque[WeightDigests] = deque(maxlen=16)
        self.layers: deque[LayerHistory] = deque(maxlen=1)
        self.batch_digests: deque[BatchDigest] = deque(maxlen=16)
        self.slice_digests: deque[SliceDigests] = deque(maxlen=256)
        self._rounds: deque[Round] = deque(maxlen=_MAX_ROUNDS)

    def add(self, finished: Round) -> None:
        self.overwritten += len(self._rounds) == _MAX_ROUNDS
        self._rounds.append(finished)

    def next_round(self) -> None:
        self.round += 1
        self.round_began = time.monotonic()

    def has_news(self) -> bool:
        return bool(self._rounds or self.parameter_digests or self.layers)

    def drain(self) -> Progress:
        rounds = _take(self._rounds)
        progress = Progress(
            model=self.model.key,
            step=self.step,
            round=self.round,
            global_step=self.global_step,
            rounds=[each.number for each in rounds],
            local_norms=[each.local_norm for each in rounds],
            reduced_norms=[each.reduced_norm for each in rounds],
            weight_digests=[each.weight_digest for each in rounds],
            parameter_digests=_take(self.parameter_digests),
            batch_digests=_take(self.batch_digests),
            slice_digests=_take(self.slice_digests),
            loss_scale=self.loss_scale,
            joined=self.peers.joined,
            in_collective=self.peers.waiting_since is not None,
            idle_seconds=time.monotonic() - self.round_began,
            skipped_backward_step=self.skipped_backward_step,
            bypassed=self.peers.bypassed,
        )
        if self.model.HasField("topology"):
            progress.steps.extend(each.step for each in rounds)
            progress.collectives.extend(each.collectives for each in rounds)
        if self.layers:
            progress.layers.CopyFrom(self.layers.popleft())
        return progress


def _take(queue: deque[T]) -> list[T]:
    """The training thread may append meanwhile."""
    return [queue.popleft() for _ in range(len(queue))]
