"""The checks behind the kind `wrong_gradient`, as `gradaudit check` lists them."""

from typing import NamedTuple

PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"
# Under this name a rank says why some checks cannot see into a model.
DEEP_AUDIT = "deep audit"
# One such reason. It holds for the kinds that follow parameters, and for none of `CHECKS`.
SPLIT_MODEL = "a rank holds only a part of the model; check once without splitting it"


class Check(NamedTuple):
    name: str
    # What holds if it passes.
    claim: str
    # Why it has not run, if no rank has said otherwise.
    idle: str


CHECKS = (
    Check("functions", "custom backwards match their forwards", "no custom Function was seen"),
    Check("compiled", "compiled code matches its loss and eager mode", "nothing is compiled"),
    Check("recomputation", "checkpoints recompute the same values", "no checkpoint was seen"),
    Check("gathers", "collectives pass their gradient back", "none has a gradient"),
    Check("token_means", "all tokens weigh the same", "no step has its loss in parts"),
    Check("accumulation", "every micro-batch reaches the update", "no accumulation was seen"),
    Check("clipping", "clipping uses the true norm", "clip_grad_norm_ was not called"),
    Check("underflow", "float16 gradients do not underflow", "no float16 runs without a scaler"),
    Check("current_weights", "the forward uses the updated weights", "no second step was seen"),
)
