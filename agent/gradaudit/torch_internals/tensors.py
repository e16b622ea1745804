"""Version counters, storages and hooks of tensors."""

import ctypes
import functools
import itertools
import mmap
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import Node
from torch.multiprocessing.reductions import StorageWeakRef

_C: Any = torch._C
_GRADIENT = operator.attrgetter("grad")
_VERSION = operator.attrgetter("_version")
# `MS_ASYNC`, with which `msync` only checks that the pages exist.
_WITHOUT_WRITING = 1


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    """None of them may have been made in inference mode."""
    return list(map(_VERSION, tensors))


def gradient_stamps(parameters: Sequence[Tensor]) -> list[int]:
    """Numbers that change when one of their gradients is written, replaced or removed."""
    gradients = list(map(_GRADIENT, parameters))
    present = itertools.compress(gradients, map(operator.is_not, gradients, itertools.repeat(None)))
    return [*map(id, gradients), *map(_VERSION, present)]


def set_version(tensor: Tensor, value: int) -> None:
    if not tensor.is_inference():
        _C._autograd._unsafe_set_version_counter((tensor,), (value,))


base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")


def node_of(tensor: Tensor) -> Node | None:
    """The autograd node that made it. Unlike `grad_fn` and `is_leaf`, this never raises."""
    try:
        return tensor.grad_fn
    except RuntimeError:  # A slice of a weight, taken and then written under `no_grad`.
        return None


def has_history(tensor: Tensor) -> bool:
    return node_of(tensor) is not None


def sparse_values(tensor: Tensor) -> Tensor:
    return tensor._values()


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Forward-mode differentiation makes these. They have no memory to read."""
    return tensor._is_zerotensor()


def storage_key(tensor: Tensor) -> int:
    """Equal for tensors that share memory, and 0 for one that has none of its own."""
    if tensor.is_sparse:
        tensor = tensor._values()
    try:
        return int(tensor.untyped_storage()._cdata)
    except (RuntimeError, NotImplementedError, ValueError):
        return 0


key_of_storage: Callable[[UntypedStorage], int] = operator.attrgetter("_cdata")


def reserve_storage_key(tensor: Tensor) -> object:
    """While the result lives, no other storage gets this key. The memory itself may be freed."""
    return StorageWeakRef((tensor._values() if tensor.is_sparse else tensor).untyped_storage())


# Takes a list or tuple of tensors, the order 2, and perhaps a `dtype`.
foreach_norm: Callable[..., Sequence[Tensor]] = torch._foreach_norm


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def hooks_after_accumulation(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def scale_of(scaler: Any) -> Tensor | None:
    """The scale as a device tensor. `get_scale` would wait for the device."""
    scale: Tensor | None = getattr(scaler, "_scale", None)
    return scale


def has_plain_values(tensor: Tensor) -> bool:
    """Whether its values exist, and can be read without running a subclass's code."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        dispatches = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if dispatches or torch.nn.parameter.is_lazy(tensor):
            return False
    return not tensor.is_meta


def owns_its_memory(tensor: Tensor) -> bool:
    """False if it is shared between processes, or may be NumPy's, a buffer's or a file's."""
    storage = tensor.untyped_storage()
    return storage.resizable() and not (tensor.is_cpu and storage.is_shared())


def is_freed(tensor: Tensor) -> bool:
    """Whether reading it would crash the process.

    FSDP frees memory under views that stay about, and a buffer's owner may unmap it.
    """
    if not storage_key(tensor) or type(tensor) not in (Tensor, torch.nn.Parameter):
        return False
    if tensor.layout != torch.strided or not tensor.numel():
        return False
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        return True
    return tensor.is_cpu and not storage.resizable() and not _is_mapped(storage)


def _is_mapped(storage: UntypedStorage) -> bool:
    if os.name != "posix":
        return True
    before = storage.data_ptr() % mmap.PAGESIZE
    start, size = ctypes.c_void_p(storage.data_ptr() - before), before + storage.nbytes()
    return not _libc().msync(start, ctypes.c_size_t(size), _WITHOUT_WRITING)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def count_users(tensor: Tensor) -> int:
    """How many objects of C++ refer to it, as a view does to its base."""
    return int(tensor._use_count())  # type: ignore[attr-defined]


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def layout_of(tensor: Tensor) -> Any:
    """The `mesh` and `placements` of a DTensor, or of the part of one that DDP was given."""
    return getattr(tensor, "_spec" if is_dtensor(tensor) else "_st_info", None)


def distributed_like(model: Any) -> Callable[[Tensor], Tensor]:
    """What makes a DTensor with the layout of this one, or of this spec, from a rank's part."""
    from torch.distributed.tensor import DTensor

    spec = getattr(model, "_spec", model)
    layout = {"placements": spec.placements, "shape": spec.shape, "stride": spec.stride}
    return functools.partial(DTensor.from_local, device_mesh=spec.mesh, **layout)


def offsets_of(tensor: Any) -> list[int]:
    """Where this rank's part of a DTensor begins, as a distributed checkpoint has it."""
    return list(map(int, tensor.__create_chunk_list__()[0].offsets))


def local_part(tensor: Any) -> Tensor:
    local: Tensor = getattr(tensor, "_local_tensor", tensor)
    return local


def wraps_tensors(kind: type) -> bool:
    """A subclass that keeps its values in other tensors, as DTensor and those for float8 do."""
    return hasattr(kind, "__tensor_flatten__") and kind.__name__ != "NestedTensor"


def inner_tensors(tensor: Any) -> list[Tensor]:
    """The plain tensors in such a subclass. The first has the values, and any others scales."""
    if not wraps_tensors(type(tensor)):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [each for part in parts if isinstance(part, Tensor) for each in inner_tensors(part)]


def innermost(tensor: Any) -> Tensor:
    """Only for a replay, where no collective is under way."""
    return inner_tensors(tensor)[0]
