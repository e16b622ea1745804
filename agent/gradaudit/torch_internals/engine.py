"""The autograd engine: how it numbers nodes, and what it is running."""

from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch.autograd.graph import Node

_torch: Any = torch
_C: Any = torch._C


next_node_number: Callable[[], int] = _torch.autograd._get_sequence_nr
# -1 outside backward.
running_backward: Callable[[], int] = _C._current_graph_task_id


def node_number(node: Node) -> int:
    return int(node._sequence_nr())


def running_node() -> Node | None:
    node: Node | None = _C._current_autograd_node()
    return node


def in_backward() -> bool:
    return running_backward() != -1


def at_end_of_backward(callback: Callable[[], None]) -> None:
    _torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_engine_call(code: CodeType) -> bool:
    return code.co_name == "_engine_run_backward"


def is_custom(node: Node) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def function_of(node: Node) -> type:
    """The custom Function that made this node."""
    function: type = getattr(node, "_forward_cls", type(node))
    return function
