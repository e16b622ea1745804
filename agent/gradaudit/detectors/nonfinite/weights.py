"""Weights that are not finite although no gradient was: loaded that way, or made by an update."""

import math

from torch import Tensor

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.divergence import explain_divergence
from gradaudit.detectors.base.findings import name_parameters, set_place
from gradaudit.detectors.nonfinite.from_peers import blame_only_if_shown
from gradaudit.detectors.nonfinite.late_values import follow_weight
from gradaudit.measure.weights import SCANNED_EVERY
from gradaudit.model.audited import AuditedModel
from gradaudit.model.updates import Update
from gradaudit.sites import Place, printable
from gradaudit.tensors.operands import describe
from gradaudit.tensors.values import extremes, is_finite
from gradaudit.torch_internals.tensors import local_part
from gradaudit_protos.v1.ingest_pb2 import ROLE_RECEIVED, Finding


def bad_weights_finding(
    context: Context, model: AuditedModel, names: list[str], *, seen_after_update: bool, felt: bool
) -> Finding:
    """With `felt`, they have just made a loss or a gradient non-finite for the first time."""
    update, own = model.updates.last, model.backend.weight_of(model.network.parameters[names[0]])
    name = printable(model.backend.name_where_not_finite(names[0], own))
    harmless = model.finiteness.update_was_harmless
    if harmless:
        # After a late verdict's update, the state holds that step's gradient too.
        state = (
            {} if model.is_judged_late else _state_of(update, model.network.parameters[names[0]])
        )
        seen_after_update = felt and any(map(_poisons, state, state.values()))
    born = update.step if update is not None and seen_after_update else model.step
    finding = context.findings.new("nonfinite", model, max(0, born))
    name_parameters(finding, names)
    weight = describe(own, name)
    what = "NaN" if weight.nans else "Inf"
    evidence = finding.evidence
    finding.cause.tensor = name
    finding.verdict = "inconclusive"
    evidence.operands.append(weight)
    evidence.weights_poisoned = True
    if model.missed_last_round:
        finding.role = ROLE_RECEIVED
        finding.summary = f"{name} holds {what}, after a step that this rank could not measure"
    elif update is None and model.step == 0:
        finding.cause.phase, finding.verdict = "weights", "reproduced"
        finding.summary = f"{name} held {what} when training began"
        evidence.fix = "Check the checkpoint, or the code that initialises this parameter."
    elif update is None or not seen_after_update:
        finding.summary = f"{name} holds {what}, which no optimizer step is known to have written"
        evidence.notes.append("Look for code that writes the weights between steps.")
        if harmless:
            evidence.notes.append(
                f"It may have been written up to {SCANNED_EVERY} updates earlier, if no step has"
                " used it. Such code may also write the optimizer's state."
            )
        follow_weight(context, model, finding, names, suspected=True)
    else:
        finding.cause.phase = "optimizer"
        finding.summary = f"the update wrote {what} into {name}, after a finite backward"
        set_place(finding, Place(update.stack))
        _explain_update(finding, update, model.network.parameters[names[0]])
        if update.by_the_script and model.backend.reduces_later:
            finding.verdict = "inconclusive"  # Its state may hold what a peer has sent.
        if update.by_the_script or finding.verdict == "inconclusive":
            follow_weight(context, model, finding, names, suspected=update.by_the_script)
        if finding.verdict == "inconclusive":
            explain_divergence(finding, model)
    blame_only_if_shown(finding, model)
    return finding


def _explain_update(finding: Finding, update: Update, parameter: Tensor) -> None:
    optimizer, evidence = update.optimizer(), finding.evidence
    if optimizer is None:
        return
    finding.cause.op = f"{type(optimizer).__name__}.step"
    tensors = _state_of(update, parameter)
    evidence.operands.extend(describe(value, key) for key, value in tensors.items())
    groups = (
        each for each in optimizer.param_groups if any(p is parameter for p in each["params"])
    )
    group = next(groups, {})
    squares = list(filter(_holds_squares, tensors))
    bad = [key for key, value in tensors.items() if not is_finite(value)]
    bad += [key for key in squares if extremes(tensors[key])[0] < 0]
    if not math.isfinite(float(group.get("lr") or 0)):
        evidence.why, evidence.fix = "The learning rate is not finite.", "Check the schedule."
    elif bad:
        evidence.optimizer_state = printable(bad[0])
        finding.summary += f": its state {bad[0]!r} is bad"
        evidence.why = f"The optimizer's {bad[0]!r} for this parameter holds invalid values."
        if update.step == 0:
            evidence.fix = "This was the first update: check the optimizer's checkpoint."
        else:
            evidence.fix = (
                "Check for huge gradients, and for code that changes them after backward."
            )
    elif squares and _vanishes(group.get("eps"), tensors[squares[0]]):
        evidence.why = (
            f"{squares[0]!r} is 0 in places and eps is 0 in this dtype, so it divides by 0."
        )
        evidence.fix = "Use a larger eps, or keep the weights in float32."
    else:
        evidence.fix = "Check code that changes gradients after backward, and the learning rate."
        return
    finding.verdict = "reproduced"


def _state_of(update: Update | None, parameter: Tensor) -> dict[str, Tensor]:
    if update is None or (optimizer := update.optimizer()) is None:
        return {}
    # ZeroRedundancyOptimizer keeps the state in an inner optimizer, on one rank.
    state = getattr(optimizer, "optim", optimizer).state.get(parameter, {})
    return {
        str(key): local_part(value)
        for key, value in state.items()
        if isinstance(value, Tensor) and key != "step"
    }


def _holds_squares(key: str) -> bool:
    return "sq" in key or key == "sum"


def _poisons(key: str, state: Tensor) -> bool:
    """Squares that have overflowed only make the update 0."""
    return not (extremes(state)[0] >= 0 if _holds_squares(key) else is_finite(state))


def _vanishes(eps: object, squares: Tensor) -> bool:
    return isinstance(eps, int | float) and bool(((squares.sqrt() + eps) == 0).any())
