"""Where a rank stands with the peers that train the same model."""

import time


class PeerState:
    """A back end writes it in the training thread, and the reporter's thread reads it."""

    def __init__(self) -> None:
        # When the training thread entered the collective that it is in.
        self.waiting_since: float | None = None
        # The rank has run out of inputs under Join.
        self.joined = False
        # The optimizer steps although the wrapper is never called, so nothing is averaged.
        self.bypassed = False

    def begin_waiting(self) -> None:
        self.waiting_since = self.waiting_since or time.monotonic()

    def end_waiting(self) -> None:
        self.waiting_since = None
