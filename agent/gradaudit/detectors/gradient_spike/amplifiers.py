"""Whether an operation makes its result large by itself, or only passes on what it is given."""

import math
import re

from gradaudit.detectors.gradient_spike.magnitudes import Range, Traced

LEAST_RATIO = 3.0
# These grow where many ordinary terms point the same way, or where terms no longer cancel.
_SUMS = frozenset(
    "mm bmm addmm baddbmm mv addmv dot sum mean add add_ sub rsub index_add index_add_ index_put"
    " index_put_ scatter_add scatter_add_ convolution convolution_backward"
    " embedding_dense_backward nll_loss_forward nll_loss2d_forward".split()
)
_SUMS_IN_BACKWARD = re.compile("attention|embedding|rnn|lstm|gru|prelu|upsample")
# These only measure how wrong a model is, let a value through, or make it smaller.
_NO_GAIN = re.compile(
    "mse_loss|l1_loss|huber_loss|log_softmax|with_logits|relu|threshold|clamp|where|masked_fill"
    "|^log(2|10|1p)?_?$|^tanh|^sigmoid"
)
# What a normalisation keeps for its derivative is part of its own work.
_SAVED = frozenset({"mean", "rstd", "save_mean", "save_invstd"})


def amplifies(now: Traced, usual: Traced, ratio: float) -> bool:
    """`ratio` is the size of the spike."""
    kernel = now.kernel
    if (
        kernel in _SUMS
        or _NO_GAIN.search(kernel)
        or (now.node and _SUMS_IN_BACKWARD.search(kernel))
    ):
        return False
    # A normalisation's other results are the gradients of its weights, which are sums.
    outputs = now.outputs[:1] if kernel.endswith("norm_backward") else now.outputs
    made = max(map(Range.times, outputs, usual.outputs), default=1.0)
    operands = zip(now.operands, usual.operands, strict=False)
    grown = (ours.times(theirs) for (name, ours), (_, theirs) in operands if name not in _SAVED)
    given = max(grown, default=1.0)
    if kernel == "pow" and not now.node:  # As in a squared error.
        given = max(given, given * given)
    least_gain = max(LEAST_RATIO, math.sqrt(given))
    return made > max(LEAST_RATIO, math.sqrt(ratio)) and made > least_gain * given
