"""One loss that every rank computes from gathered values, beside parts that need no gather.

Each rank sends back only its own slice's gradient, and the wrapper averages those. What passes the
gather is thus divided by the number of ranks, and the rest is not.
"""

from collections.abc import Collection, Iterable
from graphlib import TopologicalSorter

from torch import Tensor
from torch.autograd.graph import Node

from gradaudit.tensors import graph

# They join the terms of a loss.
_JOINS = frozenset({"Add", "Sub", "Stack"})


def parts_beside(roots: Iterable[Tensor], gathers: Collection[Node]) -> list[Tensor]:
    """The leaves that get a full gradient, where that changes the step and not only a rate.

    Those are applied to the gathered values, or reached both through a gather and around it.
    """
    around = list(graph.nodes_behind(roots, lambda node: node not in gathers))
    sources = {node: [each for each, _ in node.next_functions if each] for node in around}
    after, applied = set(gathers), list[Node]()
    for node in TopologicalSorter(sources).static_order():
        if not after.isdisjoint(sources.get(node, ())):
            after.add(node)
            if graph.kind_of(node) not in _JOINS:
                applied += (each for each in sources[node] if each not in after)
    both = set(around).intersection(graph.nodes_from(gathers))
    return graph.leaves_of(both.union(graph.nodes_from(applied)))
