"""A copy of the weights from before an update, from which a late verdict can replay its step."""

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from gradaudit.measure.flat_copies import FlatCopies
from gradaudit.tensors.checksums import in_memory_order

# Copying more takes an accelerator longer than it would stand idle after a wait, and a step with
# so many weights is long.
MAX_COPIED_BYTES = 1 << 30
_TRAINS = operator.attrgetter("requires_grad")


class WeightCopier:
    """For the parameters of one optimizer."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._all = parameters
        self._layout: tuple[list[int], list[bool]] = ([], [])
        self._trained: list[Tensor] = []
        self._copies: FlatCopies | None = None
        self.nbytes = 0

    def copy(self) -> Callable[[], dict[int, Tensor]] | None:
        """Return what gives each copy, by its parameter's id. None if waiting is the better way."""
        layout = list(map(Tensor.data_ptr, self._all)), list(map(_TRAINS, self._all))
        if layout != self._layout:
            self._layout = layout
            self._plan()
        if (copies := self._copies) is None:
            return None
        try:
            flat, trained = copies.copy(), self._trained
        except torch.OutOfMemoryError:
            self._copies = None
            return None

        def by_parameter() -> dict[int, Tensor]:
            pairs = zip(trained, copies.split(flat), strict=True)
            # A replay tells tensors apart by their storage, so each gets its own.
            return {id(p): values.as_strided(p.shape, p.stride()).clone() for p, values in pairs}

        return by_parameter

    def _plan(self) -> None:
        trained = [each for each in self._all if each.requires_grad and each.numel()]
        self._trained = sorted(trained, key=lambda each: str(each.dtype))
        self.nbytes = sum(each.numel() * each.element_size() for each in trained)
        self._copies = None
        if self.nbytes <= MAX_COPIED_BYTES and all(map(_is_dense, trained)):
            self._copies = FlatCopies([in_memory_order(each.data) for each in self._trained])


def _is_dense(parameter: Tensor) -> bool:
    if type(parameter) not in (Tensor, nn.Parameter) or parameter.layout != torch.strided:
        return False
    order = sorted(range(parameter.ndim), key=lambda d: -parameter.stride()[d])
    return parameter.data.permute(order).is_contiguous()
