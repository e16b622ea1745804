"""A forward that uses casts of the weights from before an update, as autocast's cache holds."""

from collections.abc import Iterator

from torch import Tensor
from torch.autograd.graph import Node

from gradaudit.detectors.base.detector import Backward
from gradaudit.detectors.wrong_gradient.check import Check, Flaw, percent
from gradaudit.detectors.wrong_gradient.sketches import difference
from gradaudit.hooks.live import parameters_of
from gradaudit.sites import Place
from gradaudit.tensors import graph
from gradaudit.torch_internals.engine import node_number
from gradaudit.torch_internals.saved import saved_tensors

# What a parameter's own node has for a number.
_NO_NUMBER = 1 << 62


class OldWeights(Check):
    name = "current_weights"

    def before_backward(self, backward: Backward) -> None:
        updates = (each for each in reversed(self.context.recorder.log.writes) if each.optimizer)
        update = next(updates, None)
        optimizer = update.optimizer() if update and update.optimizer else None
        if self.audit is None or update is None or optimizer is None:
            return
        stepped, stale, size = set(map(id, parameters_of(optimizer))), [], 0.0
        for node in graph.nodes_behind(backward.roots):
            if update.before_node <= node_number(node) < _NO_NUMBER:
                for cast in _old_casts(node, update.before_node):
                    weights = graph.leaves_of(each for each, _ in cast.next_functions if each)
                    stale += [each for each in weights if id(each) in stepped]
                    used = [each.tensor for each in saved_tensors(node)]
                    size = max([size, *(_lag(weight, used) for weight in weights)])
        if not (names := self.names_of(stale)):
            self.passed()
            return
        self.report(
            Flaw(
                model=self.audit.model,
                step=self.audit.step,
                place=Place(update.stack),
                severity="error",
                summary="the forward still computes with the weights from before this update",
                why="Autocast casts each weight once and keeps the result until its outermost"
                " region ends. This one spans the update, so the loss sees nothing learnt.",
                fix="Let `autocast` enclose only the forward and the loss.",
                size=size or None,
                parameters=names,
                notes=[f"They lag by up to {percent(size)} so far."] * (size >= 0.005),
            )
        )


def _old_casts(node: Node, update: int) -> Iterator[Node]:
    """Those that the node takes in, perhaps transposed, as a linear layer's weight is."""
    for source, _ in node.next_functions:
        if source is not None and source.name() == "TBackward0":
            source = source.next_functions[0][0]
        if source and source.name().startswith("ToCopyBackward") and node_number(source) < update:
            yield source


def _lag(weight: Tensor, used: list[Tensor]) -> float:
    """0 if the node has not saved the cast."""
    turned = (each.T if each.ndim == 2 and not each.is_contiguous() else each for each in used)
    casts = (each for each in turned if each.shape == weight.shape and each.dtype != weight.dtype)
    return min((difference(each.detach(), weight.detach()) for each in casts), default=0.0)
