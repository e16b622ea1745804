"""Asking a node whether a saved value matters. Many save a tensor only for its shape."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradaudit.detectors.silent_mutation.checksums import compact
from gradaudit.tensors import nested
from gradaudit.torch_internals.engine import is_custom


def derivative(node: Node, gradients: Any) -> list[Tensor] | None:
    """What the node would return now, or None if backward is about to raise there."""
    function: Any = node
    try:
        with torch.no_grad():
            return [each.to_dense().clone() for each in nested.find(function(*gradients))]
    except RuntimeError:
        return None


def differ(first: list[Tensor] | None, second: list[Tensor] | None) -> bool:
    pairs = zip(first or (), second or (), strict=False)
    return not all(bool(((a == b) | (a.isnan() & b.isnan())).all()) for a, b in pairs)


def changes_gradient(node: Node, gradients: Any, tensor: Tensor, old_value: Tensor | None) -> bool:
    """Without the old value, any other will do. A custom backward is not run a second time."""
    if is_custom(node) or (old_value is None and not tensor.is_floating_point()):
        return True
    if old_value is not None and old_value.shape != tensor.shape:
        return True
    memory = compact(tensor.data)
    current, as_it_is = memory.clone(), derivative(node, gradients)
    corner = tuple(slice(0, size) for size in memory.shape)
    try:
        memory.copy_(current * -0.5 + 0.37 if old_value is None else old_value[corner])
        return differ(as_it_is, derivative(node, gradients))
    finally:
        memory.copy_(current)
