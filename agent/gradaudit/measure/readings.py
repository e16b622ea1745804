"""Values that a detector wants on the host. They travel in the step's one read of the device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradaudit.tensors.values import host_bytes

Delivery = Callable[[list[bytes]], object]
# A model that is updated and never measured must not pile them up.
_MAX_REQUESTS = 64


class Readings:
    def __init__(self) -> None:
        self._requests: list[tuple[Sequence[Tensor], Delivery]] = []

    def ask(self, tensors: Sequence[Tensor], deliver: Delivery) -> None:
        """`deliver` gets each flat tensor's bytes after the next backward, or as the audit ends."""
        self._requests = [*self._requests[-_MAX_REQUESTS:], (tensors, deliver)]

    def wanted(self) -> list[Tensor]:
        return [each for tensors, _ in self._requests for each in tensors]

    def deliver(self, data: bytes) -> bytes:
        """`data` ends with what is `wanted`. Return the part before it."""
        requests, self._requests = self._requests, []
        end = start = len(data) - sum(each.nbytes for tensors, _ in requests for each in tensors)
        for tensors, deliver in requests:
            deliver([data[end : (end := end + each.nbytes)] for each in tensors])
        return data[:start]

    def flush(self) -> None:
        """No backward is to come, so they get a read of their own."""
        if wanted := self.wanted():
            pieces = [each.to(wanted[0].device).view(torch.uint8) for each in wanted]
            self.deliver(host_bytes(torch.cat(pieces)))
