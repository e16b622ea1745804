"""Why a well-known operation gave a non-finite value, judged by the operands that it had."""

import math
import re
from typing import NamedTuple

from gradaudit import sites
from gradaudit.diagnose.origins.far_values import FarValue
from gradaudit.diagnose.origins.origin import Origin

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
        name = origin.argument or "a tensor that was made outside the recorded step"
        return Hint(f"{name} held {what}")
    name = re.sub(r"Backward\d*$", "", origin.op.partition(" ")[0]).lower().rstrip("_")
    # An operation in a hook of the script's runs during backward, and is no derivative.
    derivative = origin.phase == "backward" and (origin.inside or "Backward" in origin.op)
    hint = _backward(origin, name) if derivative else _forward(origin, name)
    if hint is None:
        side = (
            "the derivative of " if origin.phase == "backward" and "Backward" in origin.op else ""
        )
        hint = Hint(f"{side}{origin.op.partition('Backward')[0]} gave {what}")
    if origin.far is not None:
        return _far_out_of_range(hint, origin.far)
    if origin.phase == "forward" and loss_is_finite:
        why = "The loss is finite because the value is discarded, but backward still uses it."
        return Hint(hint.summary, f"{hint.why} {why}".strip(), _WHERE_FIX)
    return hint


def _far_out_of_range(hint: Hint, far: FarValue) -> Hint:
    size = f"{far.magnitude:.3g}"
    if far.op:
        where = f"{far.op} at {sites.short(sites.user_line(far.place.stack))}"
        where += f" in {far.place.module}" if far.place.module else ""
        source, fix = f"{where} gave {size}", "Check that operation's operands."
    else:
        rows = ", ".join(map(str, far.indices))
        source = f"{far.tensor or far.argument} holds {size}"
        source += f" in row{'s' * (len(far.indices) > 1)} {rows}" if rows else ""
        fix = (
            "Check those inputs." if far.argument else "Check how those values were loaded or set."
        )
    why = f"An operand was already far out of range, and that began where {source}."
    return Hint(f"{hint.summary}, because {source}", f"{why} {hint.why}".strip(), fix)


def _forward(origin: Origin, name: str) -> Hint | None:
    values = origin.at_fault
    first, second = values.get("self"), values.get("other")
    infinite = [value for value in values.values() if math.isinf(value)]
    if "empty" in name:
        return Hint(
            f"memory from {name} was read before it was written",
            "A new tensor's memory holds whatever was there before, which may be NaN.",
            "Write every position before any is used, or begin with zeros.",
        )
    if name == "div" and second == 0:
        return Hint(
            "division of 0 by 0" if first == 0 else "division by 0",
            "The denominator is exactly 0, as a count is for an empty mask or a norm for a zero"
            " vector.",
            "Bound the denominator, as in `x / d.clamp_min(eps)`, or leave such samples out.",
        )
    if name in ("log", "log2", "log10", "rsqrt", "reciprocal") and first == 0:
        return Hint(
            f"{name} of 0",
            "The operand is exactly 0, often a probability that underflowed.",
            "Use `x.clamp_min(eps)`, or a fused form such as `log_softmax`.",
        )
    if name in ("log", "log2", "log10", "sqrt", "rsqrt", "pow") and (first or 0) < 0:
        if origin.output is not None and origin.output.nans:
            return Hint(
                f"{name} of a negative number",
                "The operand is below 0, where the function is not defined.",
                "Use `x.clamp_min(eps)`. Rounding can push a variance or a distance below 0.",
            )
    if name in ("acos", "asin", "atanh") and abs(first or 0) >= 1:
        return Hint(
            f"{name} of a value outside its domain",
            "The operand's magnitude reaches 1 or more.",
            "Use `x.clamp(-1 + eps, 1 - eps)`.",
        )
    if any(word in name for word in ("softmax", "attention")) and _has_masked_row(origin):
        return Hint(
            "softmax over a fully masked row",
            "Every score of a row is -inf, so it computes 0/0.",
            "Keep one position unmasked, or mask with `torch.finfo(dtype).min` in place of -inf.",
        )
    if name == "mul" and infinite and 0 in values.values():
        return Hint(
            "0 times infinity",
            "A masked position holds an infinite value, and multiplying it by 0 gives NaN.",
            "Replace the masked values before the product, with `masked_fill` or `torch.where`.",
        )
    if name in ("add", "sub") and len(infinite) > 1:
        return Hint("infinity minus infinity", "Both operands are infinite at the same position.")
    if name == "mean" and any(0 in each.shape for each in origin.operands):
        return Hint(
            "mean of no elements",
            "The tensor is empty, so its mean is 0/0.",
            "Divide the sum by `max(count, 1)`, or skip the term when nothing is selected.",
        )
    if name.startswith(("std", "var")) and not any(o.nans or o.infs for o in origin.operands):
        if any(math.prod(each.shape) < 2 for each in origin.operands):
            return Hint(
                f"{name} of fewer than two values",
                "It divides by one less than the number of values, as in a last batch of one.",
                "Skip the normalisation for such a batch, or pass `correction=0`.",
            )
    return _overflow(origin, name)


def _backward(origin: Origin, name: str) -> Hint | None:
    values = origin.at_fault
    at_zero = 0 in (values.get(key) for key in ("self", "result", "other", "other of div"))
    at_zero |= values.get("self of pow") == 0
    if at_zero and values.get("self of div") == 0 and name in ("log", "log2", "log10", "div"):
        return Hint(
            f"{name} at 0 in a branch that is not used",
            "No gradient flows into this position, but the derivative there is 0/0 all the same.",
            _WHERE_FIX,
        )
    if at_zero and name in ("sqrt", "pow", "rsqrt", "log", "log2", "log10", "div", "reciprocal"):
        unused = " No gradient flows into this position, but 0 times infinity is NaN."
        return Hint(
            f"{name} has an infinite slope at 0",
            "The operand is exactly 0, where the derivative is infinite."
            + (unused if values.get("self of div") == 0 else ""),
            f"Keep the operand away from 0, as in `{name}(x + eps)`.",
        )
    if any(word in name for word in _NORMS) and any(each.zeros for each in origin.operands):
        if origin.output is not None and origin.output.dtype != "float16":
            return Hint(
                f"{name} has no slope at 0",
                "The derivative divides by the result, which is 0.",
                "Add an epsilon under the root, as in `(x.square().sum() + eps).sqrt()`.",
            )
    on_edge = abs(values.get("self", 0)) == 1 or values.get("self of rsqrt") == 0
    if name in ("acos", "asin", "atanh", "acosh") and on_edge:
        return Hint(
            f"{name} has an infinite slope at ±1",
            "The operand is exactly 1 or -1. Clamping to that range does not prevent it.",
            "Use `x.clamp(-1 + eps, 1 - eps)`.",
        )
    return None if origin.inside else _overflow(origin, f"the derivative of {name}")


def _overflow(origin: Origin, name: str) -> Hint | None:
    output = origin.output
    if output is None or not output.infs or not origin.operands or 0 in origin.at_fault.values():
        return None
    if any(each.nans or each.infs for each in origin.operands):
        return None
    if any(not math.isfinite(value) for value in origin.at_fault.values()):
        return None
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
