"""Why a well-known operation gave a non-finite value, judged by the operands that it had."""

import math
import re
from typing import NamedTuple

from gradaudit.diagnose.taint import Origin

_LARGEST = {"float16": "65504", "bfloat16": "3.4e38", "float32": "3.4e38", "float64": "1.8e308"}
_NORMS = ("norm", "std", "cdist", "pdist", "hypot", "cosine")
_WHERE_FIX = (
    "Make the operand safe before the operation, as in `f(torch.where(keep, x, 1.0))`."
    " Selecting afterwards does not stop the derivative."
)


class Hint(NamedTuple):
    summary: str
    why: str = ""
    fix: str = ""


def explain(origin: Origin, *, loss_is_finite: bool) -> Hint:
    output = origin.output
    what = "NaN" if output is None or output.nans else "Inf"
    if origin.phase == "input":
        return Hint(
            f"{origin.argument} already held {what}",
            "The value was there before the step's first operation.",
            "Check these samples in the dataset and in the code that prepares the batch.",
        )
    if origin.phase == "weights":
        return Hint(
            f"{origin.tensor} already held {what}",
            "The value was there before the step's first operation.",
            "Check the checkpoint, or the code that initialises this tensor.",
        )
    if origin.op is None:
        return Hint(f"a tensor that is neither an input nor a weight already held {what}")
    name = re.sub(r"Backward\d*$", "", origin.op.partition(" ")[0]).lower().rstrip("_")
    hint = _backward(origin, name) if origin.phase == "backward" else _forward(origin, name)
    if hint is None:
        side = (
            "the derivative of " if origin.phase == "backward" and "Backward" in origin.op else ""
        )
        hint = Hint(f"{side}{origin.op.partition('Backward')[0]} gave {what}")
    if origin.phase == "forward" and loss_is_finite:
        largest = _LARGEST.get(output.dtype, "the dtype's range")
    why = f"The operands are finite, and the result exceeds {largest}."
    if output.dtype == "float16":
        fix = "Use bfloat16, or run this layer in float32. A loss scale does not change it."
        return Hint(f"{name} overflows float16", why, fix)
    if name in ("exp", "expm1", "exp2", "cosh", "sinh"):
        fix = "Clamp the operand, or use a stable form such as `logsumexp` or `softplus`."
        return Hint(f"{name} overflows", why, fix)
    if max(max(abs(each.min), abs(each.max)) for each in origin.operands) > 1e6:
        return Hint(f"{name} overflows", why, "Check the inputs' scale and the learning rate.")
    return None


def _has_masked_row(origin: Origin) -> bool:
    negative = origin.at_fault.get("self", -math.inf) == -math.inf
    return negative and any(each.infs and not each.nans for each in origin.operands)
