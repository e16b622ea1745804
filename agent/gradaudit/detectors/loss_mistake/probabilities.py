"""Probabilities that are given to a loss which takes logits or their logarithms."""

from torch import Tensor

from gradaudit.detectors.base.deep import Operation
from gradaudit.detectors.loss_mistake.mistake import Mistake
from gradaudit.record.held_values import is_plain
from gradaudit.tensors import graph
from gradaudit.torch_internals.tensors import node_of

_SQUASHES = frozenset({"Softmax", "Sigmoid"})
# What each loss applies itself.
_TAKE_LOGITS = {"cross_entropy": "softmax", "binary_cross_entropy_with_logits": "sigmoid"}
_TAKE_LOGARITHMS = ("nll_loss", "kl_div")
LOSSES = frozenset({*_TAKE_LOGITS, *_TAKE_LOGARITHMS})
# So many samples are looked at, and no fewer prove anything.
_MOST_ROWS, _FEWEST_ROWS = 32, 4


def find(operation: Operation, output: Tensor) -> Mistake | None:
    name, sources = operation.name, graph.sources_of(node_of(operation.inputs[0]))
    own = _TAKE_LOGITS.get(name)
    if not own and {"LogSoftmax"} == set(map(graph.kind_of, sources)):
        own = "softmax"
        sources = [each for x in sources for each in graph.sources_of(x.next_functions[0][0])]
    kinds = set(map(graph.kind_of, sources))
    if len(kinds) != 1 or not kinds <= _SQUASHES:
        if name != "cross_entropy" or not _sums_to_one(operation.inputs[0]):
            return None
        kinds = {"Softmax"}
    squash = kinds.pop().lower()
    if own:
        return Mistake(
            f"{name} takes logits, and is given the result of a {squash}",
            f"It applies a {own} of its own, to values that lie between 0 and 1 already. So no"
            " prediction can be confident, and the gradient fades where the model is most wrong.",
            f"Give it the values from before the {squash}. Apply that only where you predict.",
        )
    if name == "nll_loss" and output.ndim:  # That only picks each label's probability.
        return None
    return Mistake(
        f"{name} takes logarithms of probabilities, and is given the result of a {squash}",
        "It takes no logarithm itself, so what it computes is not that loss.",
        f"Use `{'log_softmax' if squash == 'softmax' else 'logsigmoid'}` in place of the {squash}.",
    )


def _sums_to_one(scores: Tensor) -> bool:
    """The graph does not show a softmax that is compiled or written by hand, and its values do."""
    if not is_plain(scores) or scores.ndim != 2 or len(scores) < _FEWEST_ROWS:
        return False
    rows = scores.detach()[:_MOST_ROWS].float()
    are_shares = (rows >= 0).all() & ((rows.sum(1) - 1).abs() < 0.01).all()
    # A head that starts with no weights gives each sample its bias, whatever that is.
    return bool(are_shares & (rows != rows[0]).any())
