"""What a torch function does to its arguments, judged by its name and keywords."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradaudit.tensors import nested

SET_DATA, SET_GRAD = "set_data", "set_grad"
_SETTERS = {"data": SET_DATA, "grad": SET_GRAD, "requires_grad": "requires_grad_"}
# These turn a tensor into Python's numbers. With the others, a script looks for a NaN.
READS = frozenset({"item", "__float__", "tolist", "numpy", "__array__"})
INSPECTIONS = READS | {"isnan", "isinf", "isfinite", "ne", "__ne__", "__bool__"}
WITHOUT_GRADIENT = INSPECTIONS | {"data", "detach", "requires_grad_", SET_DATA}
RECEIVES = frozenset({"recv", "irecv"})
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


def name_of(function: Callable[..., Any]) -> str | None:
    """None for a call that sets an attribute of no interest."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__" or name == "__set__":
        attribute: str = getattr(getattr(function, "__self__", None), "__name__", "")
        if name == "__get__":
            return attribute
        return _SETTERS.get(attribute)
    return name


def written(function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments that the call changes in place."""
    if kwargs and kwargs.get("out") is not None:
        return nested.in_operation(kwargs["out"])
    in_place = (name[-1:] == "_" and name[-2:] != "__") or name in _WRITING_OPERATORS
    shared = name in _WRITING_COLLECTIVES and is_collective(function, name)
    if in_place or shared or (kwargs and kwargs.get("inplace")):
        return nested.in_operation(args[0] if args else next(iter(kwargs.values()), None))
    return []


def is_collective(function: Callable[..., Any], name: str) -> bool:
    return name in _WRITING_COLLECTIVES and "distributed" in (
        getattr(function, "__module__", None) or ""
    )


@functools.cache
def is_random(name: str) -> bool:
    return any(word in name for word in _RANDOM)
