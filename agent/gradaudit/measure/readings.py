"""Values that a detector wants on the host. They travel with the next backward's measurement."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradaudit.guard import guard
from gradaudit.measure.transfer import Transfer

Delivery = Callable[[list[bytes]], object]
Request = tuple[Sequence[Tensor], Delivery]
# A model that is updated and never measured must not pile them up.
_MAX_REQUESTS = 64


class Readings:
    def __init__(self) -> None:
        self.requests: list[Request] = []

    def ask(self, tensors: Sequence[Tensor], deliver: Delivery) -> None:
        """`deliver` gets each flat tensor's bytes with the next verdict, or as the audit ends."""
        self.requests = [*self.requests[-_MAX_REQUESTS:], (tensors, deliver)]

    def take(self, pieces: list[Tensor | bytes]) -> Callable[[list[bytes]], list[bytes]]:
        """Add the requests to `pieces`. Return what delivers them, and gives back the rest."""
        requests, self.requests, start = self.requests, [], len(pieces)
        counts = [(len(tensors), deliver) for tensors, deliver in requests]
        for tensors, _ in requests:
            pieces += tensors

        def deliver_all(read: list[bytes]) -> list[bytes]:
            end = start
            for count, deliver in counts:
                guard(deliver, read[end : (end := end + count)])
            return read[:start]

        return deliver_all

    def flush(self, device: torch.device) -> None:
        """No backward is to come, so they get a transfer of their own."""
        if self.requests:
            pieces: list[Tensor | bytes] = []
            deliver = self.take(pieces)
            deliver(Transfer((), pieces, device).read()[1])
