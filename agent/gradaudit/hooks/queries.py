"""The calls that only ask about a tensor or time the script. Most calls that a mode hears are."""

from collections.abc import Callable
from typing import Any

_TENSOR_PROPERTIES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
_QUERIES = frozenset(
    "size dim ndimension numel nelement stride __len__ __hash__ data_ptr element_size"
    " get_device is_floating_point is_complex is_contiguous storage_offset untyped_storage"
    " _record_function_enter_new _record_function_exit _record_function_exit._RecordFunction"
    " _set_grad_enabled".split()
)


def is_query(function: Callable[..., Any]) -> bool:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return (
            getattr(getattr(function, "__self__", None), "__name__", "") not in _TENSOR_PROPERTIES
        )
    return name in _QUERIES
