"""Which slot stands for each tensor of the step, and the copies of what the step is handed."""

import weakref
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from gradaudit.record.entries import Entry, ExternalTensor
from gradaudit.record.held_values import Slot, is_plain, weakly
from gradaudit.torch_internals.engine import node_number
from gradaudit.torch_internals.tensors import (
    base_of,
    node_of,
    owns_its_memory,
    storage_key,
    version_of,
)

# Inputs are copied up to this size in all, in case the loop overwrites them. The rest are held.
COPIED_BYTES = 32 << 20


class Slots:
    def __init__(self, is_trained: Callable[[Tensor], bool]) -> None:
        self._is_trained = is_trained
        # By the id of the tensor.
        self.table: dict[int, Slot] = {}
        self.copied_bytes = 0
        # The script has computed with gradients before calling the model.
        self.began_late = False

    def is_weight(self, tensor: Tensor) -> bool:
        if type(tensor) is not Tensor and isinstance(tensor, nn.Parameter):
            return True
        return tensor.requires_grad and node_of(tensor) is None and self._is_trained(tensor)

    def of(self, tensor: Tensor) -> Slot | None:
        """None if it is new to the step, or has been written since the log last saw it."""
        if (slot := self.table.get(id(tensor))) is None:
            return None
        if (slot.tensor() if slot.tensor else getattr(slot, "held", None)) is not tensor:
            return None
        unchanged = slot.last_version is None or slot.last_version == version_of(tensor)
        return slot if unchanged else None

    def producer_of(self, tensor: Tensor) -> Slot | None:
        """The slot of the entry's result that this tensor is, or is a view of."""
        slots = (self.of(each) for each in (tensor, base_of(tensor)) if each is not None)
        return next((slot for slot in slots if type(slot) is Slot), None)

    def add_external(
        self, tensor: Tensor, entry: Entry, earlier: Sequence[Entry]
    ) -> ExternalTensor:
        external = self.table[id(tensor)] = ExternalTensor()
        external.held, learns = tensor, tensor.requires_grad
        if learns or type(tensor) is not Tensor:
            external.requires_grad, external.is_weight = learns, self.is_weight(tensor)
            if external.is_weight:
                return external
            self._note_history(external, tensor, earlier)
        size = tensor.numel() * tensor.element_size()
        if type(tensor) is not Tensor:  # A subclass is held as it is: its code must not run.
            pass
        elif self.copied_bytes + size <= COPIED_BYTES:
            external.held, external.copied = (tensor.detach() if learns else tensor).clone(), True
            self.copied_bytes += size
        elif is_plain(tensor) and not owns_its_memory(tensor):
            external.held = tensor.new_zeros(()).expand(tensor.shape)
            external.borrowed = weakly(tensor)
        else:
            external.held = tensor.detach()
        external.tensor = weakref.ref(tensor)
        external.storage = storage_key(tensor)
        external.version = external.last_version = version_of(tensor)
        if external.storage and base_of(tensor) is not None and _has_strides(tensor):
            external.view = tensor.stride(), int(tensor.storage_offset())
        entry.size += size
        return external

    def _note_history(
        self, external: ExternalTensor, tensor: Tensor, earlier: Sequence[Entry]
    ) -> None:
        if (node := node_of(tensor)) is not None:
            external.has_history, external.node_name = True, node.name()
            number = node_number(node)
            made_in = (e.number for e in reversed(earlier) if e.first_node <= number < e.end_node)
            external.source = next(made_in, None)
            self.began_late |= external.source is None

    def add_results(self, entry: Entry, tensors: Iterable[Tensor], from_model: bool) -> None:
        entry.outputs = outputs = list[Slot | None]()
        for tensor in tensors:
            known = id(tensor) in self.table and self.of(tensor) is not None
            may_be_weight = type(tensor) is not Tensor or tensor.requires_grad
            if known or (may_be_weight and self.is_weight(tensor)):
                outputs.append(None)
            else:
                outputs.append(slot := Slot())
                slot.tensor, slot.from_model = weakref.ref(tensor), from_model
                self.table[id(tensor)] = slot

    def note_written(self, tensors: Iterable[Tensor]) -> None:
        """The log has this write, so the tensors keep their slots."""
        for tensor in tensors:
            if (slot := self.table.get(id(tensor))) and slot.last_version is not None:
                slot.last_version = version_of(tensor)

    def keep_only(self, used: set[Slot]) -> None:
        self.table = {key: slot for key, slot in self.table.items() if slot in used}
        copies = (each.held for each in used if type(each) is ExternalTensor and each.copied)
        self.copied_bytes = sum(each.nbytes for each in copies if _has_strides(each))

    def forget_external(self) -> None:
        """The loop may now refill its batch unseen, so the next use is a new tensor."""
        self.table = {key: slot for key, slot in self.table.items() if type(slot) is Slot}


def _has_strides(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
