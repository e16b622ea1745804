"""`--on-spike skip`: one rank sees the spike, and all must drop the step or none.

A healthy step pays for no message. Ranks meet only when the reduced gradient, which they all
have, is larger than it has lately been.
"""

from collections import deque

from gradaudit.detectors.base.detector import Fault
from gradaudit.model.audited import MeasuredStep
from gradaudit.notices import decline
from gradaudit.ranks.barrier import StoreBarrier
from gradaudit_protos.v1.ingest_pb2 import Rank

_RECENT = 32
_ABOVE_RECENT = 1.5


class SpikeVote:
    def __init__(self) -> None:
        self._norms: deque[float] = deque(maxlen=_RECENT)

    def drops(self, step: MeasuredStep, spike: Fault | None, rank: Rank) -> bool:
        """`spike` is what this rank has seen."""
        backend = step.model.backend
        reduces = bool(backend.wrapper_name) and not backend.peers.bypassed
        reduces |= backend.shares_norm and not backend.reduces_later
        together = len(backend.ranks) == rank.world_size and reduces
        if backend.updates_in_backward or backend.custom_reduction:
            decline("spikes are not skipped where a hook of the script's reduces or updates")
            return False
        if rank.world_size > 1 and not together:
            decline("spikes are skipped only where one wrapper, mesh or pipeline spans all ranks")
            return False
        dropped = self._vote(step, spike is not None, rank) if rank.world_size > 1 else bool(spike)
        if dropped and spike is not None and spike.finding is not None:
            spike.finding.evidence.action = "skip"
        return dropped

    def _vote(self, step: MeasuredStep, spiked: bool, rank: Rank) -> bool:
        model, dropped = step.model, False
        norm = step.measured.reduced_norm / (step.measured.loss_scale or 1.0)
        if self._norms and norm > _ABOVE_RECENT * max(self._norms):
            key = f"{rank.attempt_id}/{model.key}/{model.round}/spike"
            barrier = StoreBarrier(key, rank.world_size)
            barrier.add("spiked", spiked)
            barrier.arrive(diagnosing=False)
            barrier.wait(0)
            everyone = barrier.add("arrived", 0) == rank.world_size
            dropped = barrier.settle(everyone and barrier.add("spiked", 0) > 0)
        if not dropped:
            self._norms.append(norm)
        return dropped
