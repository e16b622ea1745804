"""What a torch function does to its arguments, judged by its name and keywords."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradaudit.tensors import nested
from gradaudit.torch_internals.compiler import never_compile

SET_DATA, SET_GRAD = "set_data", "set_grad"
# These turn a tensor into Python's numbers. With the others, a script looks for a NaN.
READS = frozenset({"item", "__float__", "tolist", "numpy", "__array__"})
INSPECTIONS = READS | {"isnan", "isinf", "isfinite", "ne", "__ne__", "__bool__"}
WITHOUT_GRADIENT = INSPECTIONS | {"data", "detach", "requires_grad_", SET_DATA}
# On an accelerator, a NaN in their first argument trips an assert.
ASSERTING = frozenset({"binary_cross_entropy", "multinomial"})
RECEIVES = frozenset({"recv", "irecv"})

_SETTERS = {"data": SET_DATA, "grad": SET_GRAD, "requires_grad": "requires_grad_"}
_TENSOR_PROPERTIES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
# These only ask about a tensor, or time the script.
_QUERIES = frozenset(
    "size dim ndimension numel nelement stride __len__ __hash__ data_ptr element_size"
    " get_device is_floating_point is_complex is_contiguous storage_offset untyped_storage"
    " _record_function_enter_new _record_function_exit _record_function_exit._RecordFunction"
    " _set_grad_enabled".split()
)
_WRITING_OPERATORS = frozenset(
    f"__i{name}__"
    for name in "add sub mul div truediv floordiv pow mod and or xor lshift rshift".split()
) | {"__setitem__", SET_DATA}
_WRITING_COLLECTIVES = frozenset(
    "all_reduce broadcast reduce recv irecv all_gather all_gather_into_tensor"
    " all_gather_single reduce_scatter reduce_scatter_tensor reduce_scatter_single"
    " all_to_all all_to_all_single scatter".split()
)
_RANDOM = (
    "rand dropout bernoulli multinomial normal gumbel uniform exponential poisson rrelu"
    " attention gamma dirichlet binomial cauchy geometric fractional".split()
)
_MOVES = frozenset("to cuda cpu float double pin_memory contiguous clone __getitem__".split())


class Facts(NamedTuple):
    name: str
    # It changes its first argument, whatever its keywords are.
    in_place: bool
    collective: bool
    random: bool
    # Each value of its result is one of its first argument's, perhaps in another dtype.
    moves: bool


@functools.lru_cache(maxsize=4096)
def facts_of(function: Callable[..., Any]) -> Facts | None:
    """None for a call that computes nothing, as most of those that reach a mode are."""
    name: str = getattr(function, "__name__", "")
    attribute = getattr(getattr(function, "__self__", None), "__name__", "")
    if name == "__get__":
        name = attribute if attribute in _TENSOR_PROPERTIES else "size"
    elif name == "__set__":
        name = _SETTERS.get(attribute, "size")
    if name in _QUERIES:
        return None
    distributed = "distributed" in (getattr(function, "__module__", None) or "")
    collective = distributed and name in _WRITING_COLLECTIVES
    in_place = (name[-1:] == "_" and name[-2:] != "__") or name in _WRITING_OPERATORS
    random = any(word in name for word in _RANDOM)
    return Facts(name, in_place or collective, collective, random, name in _MOVES)


def written(facts: Facts, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments that the call changes in place."""
    if kwargs.get("out") is not None:
        return nested.in_operation(kwargs["out"])
    if facts.in_place or kwargs.get("inplace"):
        return nested.in_operation(args[0] if args else next(iter(kwargs.values()), None))
    return []


def harmless_call(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Tensor]:
    """Call one of `ASSERTING` so that it cannot trip. Also return the sum of its input.

    A finite input gives the same bits as a plain call, and any other gives a loss of NaN.
    """
    total = args[0].detach().sum(dtype=torch.float32)
    result = function(args[0].nan_to_num(0.5, 0.5, 0.5), *args[1:], **kwargs)
    return result + (total * 0).to(result.dtype) if result.is_floating_point() else result, total


never_compile(facts_of.__wrapped__, nor_callees=True)
