"""A replay reads the script's large tensors where they lie, and copies one before it writes it."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from gradaudit.deadline import ReplayStopped
from gradaudit.tensors import nested
from gradaudit.torch_internals.kernels import TorchDispatchMode, op_facts
from gradaudit.torch_internals.tensors import set_version, storage_key, version_of


class CopyOnWrite(TorchDispatchMode):
    """It lies under a tracer, to which each tensor keeps the storage that it had."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.copies: dict[int, UntypedStorage] = {}
        self._versions: list[tuple[Tensor, int]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def before_write(self, tensor: Tensor) -> None:
        if tensor.layout != torch.strided or not (key := storage_key(tensor)):
            raise ReplayStopped("it writes into a tensor of the script's that cannot be copied")
        if key not in self.copies:
            self.copies[key] = tensor.untyped_storage().clone()
        self._versions.append((tensor, version_of(tensor)))

    def close(self) -> None:
        """Torch has counted each write all the same, perhaps on a tensor that had no stand-in."""
        while self._versions:
            set_version(*self._versions.pop())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        facts, call = op_facts(func), (args, kwargs or {})
        if not (facts.is_view or facts.reshapes_in_place):
            call = nested.replace(call, Tensor, self._in_copy, longest=nested.ANY_LENGTH)
        result = func(*call[0], **call[1])
        return args[0] if args and result is call[0][0] else result

    def _in_copy(self, tensor: Tensor, _path: str) -> Tensor:
        if (copy := self.copies.get(storage_key(tensor))) is None:
            return tensor
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(copy, *layout)
