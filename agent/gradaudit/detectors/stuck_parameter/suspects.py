"""Parameters that may be stuck. Each is cleared as soon as one of its values changes."""

import struct
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit import sites
from gradaudit.detectors.base.moments import Moment
from gradaudit.model.audited import AuditedModel
from gradaudit.tensors.checksums import checksum
from gradaudit.tensors.values import real_values
from gradaudit.torch_internals.tensors import local_part


class Reason(NamedTuple):
    summary: str
    why: str
    fix: str


class Suspects:
    def __init__(
        self,
        model: AuditedModel,
        parameters: dict[str, Tensor],
        reason: Reason,
        line: sites.Line | None,
        since: int,
    ) -> None:
        self.model = model
        self.parameters = parameters
        self.reason = reason
        self.line = line
        # The optimizer's count of updates when the watch began.
        self.since = since
        self.born = Moment.of_update(model)
        # For those that the latest update should have moved: a number that is positive if so.
        self.due: dict[str, Tensor] = {}
        self._first: dict[str, bytes] = {}

    def keep(self, parameters: Mapping[str, Tensor]) -> None:
        self.parameters = {n: p for n, p in self.parameters.items() if parameters.get(n) is p}

    def gradient_size(self, name: str) -> Tensor:
        gradient = self.parameters[name].grad
        return torch.zeros(()) if gradient is None else largest(gradient)

    def check(
        self, guarded: Callable[..., object], then: Callable[[list[str]], None] | None
    ) -> None:
        """`then` gets the names of those that are as they were, and should have moved."""
        names = list(self.parameters)
        due = [name for name in names if name in self.due] if then else []
        tensors = [checksum(local_part(self.parameters[name])) for name in names]
        tensors += [self.due[name].float().reshape(1) for name in due]

        def compare(read: list[bytes]) -> None:
            for name, now in zip(names, read, strict=False):
                if self._first.setdefault(name, now) != now:
                    self.parameters.pop(name, None)
            sizes = zip(due, read[len(names) :], strict=True)
            pushed = [name for name, size in sizes if struct.unpack("f", size)[0] > 0]
            if then is not None:
                then([name for name in pushed if name in self.parameters])

        if names:
            self.model.readings.ask(tensors, lambda read: guarded(compare, read))


def largest(tensor: Tensor) -> Tensor:
    values = real_values(local_part(tensor))
    if not values.numel():
        return torch.zeros((), device=values.device)
    return torch.maximum(values.amax(), -values.amin()).float()
