"""Walking an autograd graph."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor
from torch.autograd.graph import Node

# They pick, arrange or cast their operands' values, and compute none.
_MOVES = frozenset(
    "View UnsafeView ReshapeAlias Squeeze Unsqueeze T Transpose Permute Expand Slice Select Index"
    " IndexSelect Split SplitWithSizes Unbind Cat Stack Clone ToCopy Alias _DDPSink".split()
)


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


def kind_of(node: Node) -> str:
    """Such as `Relu` for `ReluBackward0`."""
    return type(node).__name__.partition("Backward")[0]


def sources_of(node: Node | None) -> list[Node]:
    """The nodes that computed the values of this one's result, which may be just this one."""
    pending, seen, sources = [node], set(), []
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            if kind_of(node) in _MOVES:
                pending.extend(source for source, _ in node.next_functions)
            else:
                sources.append(node)
    return sources


def leaves_of(nodes: Iterable[Node]) -> list[Tensor]:
    accumulators = (node for node in nodes if type(node).__name__ == "AccumulateGrad")
    return [getattr(node, "variable") for node in accumulators]  # noqa: B009
