"""Copies of a model's buffers: for a replay to start from, and for a skipped step to go back to."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradaudit.torch_internals.modules import buffer_table
from gradaudit.torch_internals.tensors import has_plain_values, version_of

# A larger buffer is copied only once it has been seen to change. Most are constant masks.
ALWAYS_COPIED = 1 << 16


class BufferValue(NamedTuple):
    module: nn.Module
    name: str
    buffer: Tensor
    value: Tensor
    version: int


BufferValues = list[BufferValue]


class Buffers:
    def __init__(self, root: nn.Module) -> None:
        self._owners = [each for each in root.modules() if buffer_table(each)]
        self._first_versions: dict[tuple[int, str], int] = {}

    def copy(self, *, everything: bool = False) -> BufferValues:
        return [
            BufferValue(module, name, buffer, buffer.detach().clone(), version_of(buffer))
            for module in self._owners
            for name, buffer in buffer_table(module).items()
            if buffer is not None
            and has_plain_values(buffer)
            and (everything or buffer.numel() <= ALWAYS_COPIED or self._changes(module, name))
        ]

    def _changes(self, module: nn.Module, name: str) -> bool:
        version = version_of(getattr(module, name))
        return self._first_versions.setdefault((id(module), name), version) != version


def restore(values: BufferValues) -> None:
    with torch.no_grad():
        for module, name, buffer, value, _ in values:
            if buffer.shape == value.shape:
                buffer.data.copy_(value)
            buffer_table(module)[name] = buffer
