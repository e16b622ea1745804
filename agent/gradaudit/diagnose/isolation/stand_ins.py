"""The tensors that a replay finds in the place of the script's."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

from gradaudit.measure.measurement import MAIN_GRAD
from gradaudit.tensors.values import is_finite
from gradaudit.torch_internals.tensors import (
    gradient_hooks,
    has_history,
    has_plain_values,
    is_dtensor,
    is_freed,
    reserve_storage_key,
    storage_key,
)

# A small tensor is copied, since a kernel or NumPy may write it where no dispatch mode sees that.
_OWN_COPY_ELEMENTS, _OWN_COPIES_BYTES = 1 << 16, 64 << 20


class StandIns:
    def __init__(
        self, earlier_weights: Mapping[int, Tensor], copy_of: Callable[[Any], Any]
    ) -> None:
        """`earlier_weights` are those that the step had, where an update has changed them since."""
        self._earlier, self._copy_of = earlier_weights, copy_of
        # By the id of the real tensor.
        self.by_real: dict[int, Tensor] = {}
        # The storages that the replay has made, and may write freely.
        self.own_storages: set[int] = set()
        # The storage that stands in for each real one.
        self.storage_for: dict[int, int] = {}
        self._real_storages: dict[int, int] = {}
        self._held: list[object] = []
        self._copied_bytes = 0
        self._main_grads: dict[int, Tensor] = {}
        self._scratch: dict[tuple[torch.dtype, torch.device], Tensor] = {}
        self._scratches: list[Tensor] = []

    def of(self, real: Tensor) -> Tensor:
        if id(real) not in self.by_real:
            stand_in = self.by_real[id(real)] = self._make(real)
            self._held.append(real)
            self.note_pair(storage_key(real), stand_in)
            if stand_in is not real and type(real) in (Tensor, nn.Parameter):
                self._give_hooks_and_attributes(real, stand_in)
        return self.by_real[id(real)]

    def adopt(self, stand_in: Tensor) -> None:
        """One that was made elsewhere, for a weight of which the script has only a shard."""
        self._held.append(key := object())
        self.by_real[id(key)] = stand_in

    def note_pair(self, storage: int, stand_in: Tensor) -> None:
        if storage and (key := storage_key(stand_in)):
            self.storage_for.setdefault(storage, key)
            self._real_storages[key] = storage
            self._held.append(reserve_storage_key(stand_in))

    def real_storage(self, storage: int) -> int:
        """The script's storage that one of the replay's stands in for, or is."""
        return self._real_storages.get(storage, storage)

    def copy_in_place_of(self, stand_in: object, value: Tensor) -> Tensor:
        copied = self.clone(value)
        if isinstance(stand_in, Tensor):
            self.note_pair(self.real_storage(storage_key(stand_in)), copied)
        return copied

    def clone(self, value: Tensor) -> Tensor:
        copied = value.detach().clone()
        self.own_storages.add(storage_key(copied))
        return copied

    def main_grad_of(self, stand_in: Tensor) -> Tensor | None:
        """Several share their memory, so whoever reads one must zero it."""
        return self._main_grads.get(id(stand_in))

    def written_gradients(self) -> list[Tensor]:
        written = [each for each in self._scratches if not is_finite(each)]
        return list(self._main_grads.values()) if written else []

    def _make(self, real: Tensor) -> Tensor:
        values = self._earlier.get(id(real), real)
        if type(real) is Tensor and real.requires_grad and not has_history(real):
            return values.data.requires_grad_()
        if isinstance(real, nn.Parameter):
            if is_dtensor(real):
                return nn.Parameter(real.detach(), real.requires_grad)
            plain = type(real) is nn.Parameter
            return nn.Parameter(values.data, real.requires_grad) if plain else real
        if not (has_plain_values(real) or is_dtensor(real)) or real.is_nested:
            return real
        small = real.numel() <= _OWN_COPY_ELEMENTS and not is_freed(real)
        if small and self._copied_bytes < _OWN_COPIES_BYTES:
            self._copied_bytes += real.numel() * real.element_size()
            return self.clone(real)
        return real.data

    def _give_hooks_and_attributes(self, real: Tensor, stand_in: Tensor) -> None:
        for name, value in vars(real).copy().items():
            if name == MAIN_GRAD and isinstance(value, Tensor):
                vars(stand_in)[name] = self._main_grads[id(stand_in)] = self._like(value)
            else:
                vars(stand_in)[name] = self._copy_of(value)
        for hook in gradient_hooks(real) if stand_in.requires_grad else ():
            stand_in.register_hook(self._copy_of(hook))

    def _like(self, gradient: Tensor) -> Tensor:
        """Zeros, in memory that all parameters share under storages of their own."""
        kind, size = (gradient.dtype, gradient.device), gradient.numel()
        if kind not in self._scratch or len(self._scratch[kind]) < size:
            self._scratch[kind] = gradient.new_zeros(size)
            self._scratches.append(self._scratch[kind])
        view = from_dlpack(self._scratch[kind][:size].view(gradient.shape))
        self.own_storages.add(storage_key(view))
        return view
