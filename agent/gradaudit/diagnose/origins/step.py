"""The part of the log that a diagnosis replays, and what is known of how it went in training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit.deadline import Deadline
from gradaudit.diagnose.replay.exchange import Exchange
from gradaudit.diagnose.replay.rerun import Replay
from gradaudit.diagnose.replay.tracer import Tracer
from gradaudit.model.backend import Backend
from gradaudit.record.entries import BACKWARD, SCALE, Entry, ExternalTensor, Slot
from gradaudit.record.log import Log


class Spiked(NamedTuple):
    """What has spiked: the norm of the whole gradient, that of some `parameters`, or the loss."""

    value: float
    usual: float
    what: str = "the gradient norm"
    parameters: Sequence[str] = ()
    is_loss: bool = False

    @property
    def is_whole(self) -> bool:
        return not (self.parameters or self.is_loss)


@dataclass(slots=True)
class Step:
    """What to replay. Without a `loss`, the model's gradients are what is traced."""

    entries: Sequence[Entry]
    model: Backend
    models: Sequence[Backend]
    device: torch.device
    loss: Slot | None = None
    # The last entry is a forward that raised, perhaps at the sight of a NaN.
    raised: bool = False
    # Reasons why a clean replay would prove nothing.
    doubts: list[str] = field(default_factory=list)
    # What the script did before it. A capsule has none.
    log: Log | None = None
    # Some of that went unrecorded.
    began_unrecorded: bool = False
    # The limit that cut the record short, or an empty string.
    limit_passed: str = ""
    # The parameters whose gradient was not finite.
    bad_parameters: Sequence[str] = ()
    exchange: Exchange | None = None
    spiked: Spiked | None = None
    # Otherwise the run may be healthy, and a replay that could leave a trace is not made.
    is_error: bool = True
    # Its replay keeps what backward needs on the host.
    offloads: bool = False

    def replay(
        self, deadline: Deadline, tracer: Tracer | None, weights: Mapping[int, Tensor] | None = None
    ) -> Replay:
        where = self.entries, self.models, self.device
        replay = Replay(*where, deadline, tracer, for_an_error=self.is_error, weights=weights)
        replay.offloads = self.offloads
        return replay

    @property
    def external_tensors(self) -> list[ExternalTensor]:
        slots = (slot for entry in self.entries for slot in entry.inputs)
        return [slot for slot in slots if isinstance(slot, ExternalTensor)]

    def most(self, value: float) -> float:
        """Over the ranks that replay together. They take the same turns by deciding on this."""
        return value if self.exchange is None else self.exchange.most(value)

    def losses(self, replay: Replay) -> list[tuple[float, float]]:
        """Each loss in the step and in the replay, before any scaling."""
        kind = SCALE if any(entry.kind == SCALE for entry in self.entries) else BACKWARD
        return [
            (float(entry.loss), float(again))
            for entry, again in replay.losses.items()
            if entry.kind == kind and entry.loss is not None
        ]
