"""Where a rank sits among those that train one model, and which of them hold its weights."""

from collections.abc import Sequence
from typing import NamedTuple


class Topology(NamedTuple):
    """Leave out each way in which the model is not cut. Plain replicas, as DDP's, need none.

    Ranks with the same `stages` and `part` ought to get different batches.
    """

    replica: int | None = None
    shard: int | None = None
    stages: Sequence[int] = ()
    # Under tensor parallelism.
    part: int | None = None
    # The global ranks that ought to hold this rank's weights, itself included. Empty for all of
    # the model's ranks. They are compared only if the back end sets `replicas_agree`.
    equal_ranks: Sequence[int] = ()
    # Only the script keeps them equal, so they are held to it once they have shown that they are.
    equal_if_shown: bool = False
