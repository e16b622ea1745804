"""What a dispatch mode can know about a kernel from its schema."""

import functools
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


class Argument(NamedTuple):
    name: str
    written: bool
    only_written: bool


class OpFacts(NamedTuple):
    name: str
    arguments: tuple[Argument, ...]
    is_view: bool
    pointwise: bool
    collective: bool
    # It changes which values a tensor shows, and none of them.
    reshapes_in_place: bool
    random: bool


def is_higher_order(op: Any) -> bool:
    return isinstance(op, torch._ops.HigherOrderOperator)


def is_pointwise(name: str) -> bool:
    """Whether this operation computes each value from the same place of its operands."""
    kernels = getattr(torch.ops.aten, name, None) if name else None
    overloads = kernels.overloads() if kernels is not None and hasattr(kernels, "overloads") else ()
    return any(torch.Tag.pointwise in getattr(kernels, each).tags for each in overloads)


@functools.cache
def op_facts(op: Any) -> OpFacts:
    schema = op._schema
    arguments = tuple(
        Argument(each.name, bool(each.alias_info and each.alias_info.is_write), each.is_out)
        for each in schema.arguments
    )
    aliases = [each.alias_info for each in schema.returns]
    communicates = "c10d" in op.namespace or op.namespace in ("_dtensor", "symm_mem")
    return OpFacts(
        name=schema.name.partition("::")[2],
        arguments=arguments,
        is_view=bool(aliases) and all(alias and not alias.is_write for alias in aliases),
        pointwise=torch.Tag.pointwise in op.tags,
        collective=communicates and not schema.name.endswith("_wrap_tensor_autograd"),
        reshapes_in_place=torch.Tag.inplace_view in op.tags,
        random=torch.Tag.nondeterministic_seeded in op.tags,
    )


@functools.cache
def taking_a_generator(op: Any) -> Any:
    """The same kernel with an argument `generator`. None if it has no such form."""
    own = {(each.name, str(each.type)) for each in op._schema.arguments if each.name != "generator"}
    for other in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        names = {(each.name, str(each.type)) for each in other._schema.arguments}
        if names == own | {("generator", "Optional[Generator]")}:
            return other
    return None
