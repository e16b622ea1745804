"""Walking an autograd graph."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor
from torch.autograd.graph import Node


def nodes_behind(
    roots: Iterable[Tensor], through: Callable[[Node], bool] = lambda node: True
) -> Iterator[Node]:
    """Each node that backward would reach from `roots`, by nodes for which `through` holds."""
    return nodes_from([root.grad_fn for root in roots], through)


def nodes_from(
    first: Iterable[Node | None], through: Callable[[Node], bool] = lambda node: True
) -> Iterator[Node]:
    pending = list(first)
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and through(node):
            seen.add(node)
            yield node
            pending.extend(source for source, _ in node.next_functions)


def leaves_of(nodes: Iterable[Node]) -> list[Tensor]:
    accumulators = (node for node in nodes if type(node).__name__ == "AccumulateGrad")
    return [getattr(node, "variable") for node in accumulators]  # noqa: B009
