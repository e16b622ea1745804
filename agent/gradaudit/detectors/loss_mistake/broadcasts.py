"""A prediction and a target whose shapes broadcast, so that each meets every other's."""

from collections.abc import Iterable

from torch import Tensor
from torch.autograd.graph import Node

from gradaudit.detectors.base.deep import Operation
from gradaudit.detectors.loss_mistake.mistake import Mistake
from gradaudit.tensors import graph
from gradaudit.torch_internals.tensors import base_of, node_of, storage_key

LOSSES = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})
DIFFERENCES = frozenset({"sub", "subtract", "__sub__", "__rsub__"})
_SIZES = frozenset({"Pow", "Abs"})
_ELEMENTWISE = _SIZES | {"Mul", "Div", "Sqrt"}
_TOTALS = ("MeanBackward0", "SumBackward0")


def find(operation: Operation, output: Tensor) -> Mistake | None:
    if len(operation.inputs) < 2 or any(each.is_nested for each in operation.inputs[:2]):
        return None
    one, other = operation.inputs[:2]
    by_hand = operation.name in DIFFERENCES
    shapes = short, long = sorted((tuple(one.shape), tuple(other.shape)), key=len)
    column = short and short[-1] > 1 and long == (*short, 1)
    # A target of `[N] + [N, 1]` has been broadcast before it got here.
    square = len(short) == 2 and set(shapes) == {(short[0], 1), (short[0], short[0])}
    if not (column or (square and short[0] > 1 and short != long and not by_hand)):
        return None
    if _compares_all_pairs(one, other) if by_hand else square and output.ndim:
        return None
    what = "the loss subtracts" if by_hand else f"{operation.name} compares"
    return Mistake(
        f"{what} tensors of the shapes {list(one.shape)} and {list(other.shape)}",
        "They broadcast, so each prediction is compared with every sample's target. The model then"
        " learns to predict the targets' mean.",
        "Give both the same shape, as with `prediction.squeeze(-1)`.",
        if_an_error=by_hand,
    )


def _compares_all_pairs(one: Tensor, other: Tensor) -> bool:
    """Whether the script means to, as in a ranking loss or in `samples[:, None] - targets`."""
    column = max(one, other, key=Tensor.dim)
    node, base = node_of(column), base_of(column)
    if node is not None:
        widened = graph.kind_of(node) == "Unsqueeze"
    else:
        widened = base is not None and base.ndim < column.ndim and base.numel() == column.numel()
    return (
        widened
        or storage_key(one) == storage_key(other)
        or one.requires_grad == other.requires_grad
    )


def errors_among(nodes: Iterable[Node]) -> set[Node]:
    """The nodes whose results are squared or made absolute, and then summed whole."""
    pending = [(node, False) for node in nodes if node.name() in _TOTALS]
    seen: set[tuple[Node, bool]] = set()
    while pending:
        node, sized = pending.pop()
        operands = [each for each, _ in node.next_functions if each is not None]
        sized |= graph.kind_of(node) in _SIZES or len(set(operands)) < len(operands)
        for each in operands:
            if (each, sized) not in seen:
                seen.add((each, sized))
                if graph.kind_of(each) in _ELEMENTWISE:
                    pending.append((each, sized))
    return {node for node, sized in seen if sized}
