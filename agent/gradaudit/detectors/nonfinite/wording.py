"""Putting what is known of a non-finite value into its finding."""

import torch

from gradaudit import sites
from gradaudit.detectors.base.divergence import explain_divergence
from gradaudit.detectors.base.findings import name_parameters, set_place
from gradaudit.diagnose.origins import hints
from gradaudit.diagnose.origins.origin import Origin
from gradaudit.diagnose.origins.search import Diagnosis
from gradaudit.model.audited import AuditedModel, MeasuredStep
from gradaudit.model.updates import Update
from gradaudit.sites import printable
from gradaudit.tensors.values import is_finite
from gradaudit_protos.v1.ingest_pb2 import ROLE_RECEIVED, ROLE_SUSPECT, Finding


def write_into(finding: Finding, diagnosis: Diagnosis) -> None:
    evidence, origin = finding.evidence, diagnosis.origin
    finding.diagnosing = False
    finding.verdict = diagnosis.verdict
    evidence.notes.extend(map(printable, diagnosis.notes))
    if diagnosis.micro_batch is not None:
        evidence.micro_batch = diagnosis.micro_batch
    if diagnosis.verdict == "not_reproduced":
        finding.summary = "a non-finite gradient did not recur when the step ran again"
        evidence.why = "The same data, weights and kernels gave finite values the second time."
        evidence.fix = "Suspect a transient fault on this host or device. See `gradaudit hosts`."
    elif diagnosis.verdict == "compiled_only":
        finding.summary = "the gradient is not finite when compiled, and finite in eager mode"
        evidence.fix = "Run this part without `torch.compile`, and report it to PyTorch."
    if origin is None:
        if diagnosis.from_data:
            finding.cause.phase = "input"
        return
    if diagnosis.parameters:
        name_parameters(finding, diagnosis.parameters)
    hint = hints.explain(origin, loss_is_finite=diagnosis.loss_is_finite)
    finding.summary, evidence.why, evidence.fix = map(printable, hint)
    for name, value in (("phase", origin.phase), ("op", origin.op), ("tensor", origin.tensor)):
        if value:
            setattr(finding.cause, name, printable(value))
    if origin.far is not None and origin.far.tensor:
        finding.cause.tensor = printable(origin.far.tensor)
    if (born := origin.steps.get(finding.model, finding.step)) != finding.step:
        if finding.HasField("global_step"):
            finding.global_step += born - finding.step
        finding.step = born
    set_place(finding, origin.place)
    if origin.inside:
        where = "It was made at" if origin.phase else "It was first used at"
        evidence.notes.append(printable(f"{where} {sites.short(sites.user_line(origin.inside))}."))
    evidence.operands.extend(origin.operands)
    evidence.argument = printable(origin.argument)
    evidence.path.extend(map(printable, [origin.op or origin.tensor or "input", *diagnosis.path]))
    if len(evidence.path) > 1 and evidence.path[0] == evidence.path[1]:
        del evidence.path[0]
    evidence.samples.extend(diagnosis.samples)
    if origin.positions and not diagnosis.samples:
        rows = ", ".join(map(str, origin.positions[0]))
        evidence.notes.append(f"In the tensor's first dimension it lies at {rows}.")


def blame_divergence(finding: Finding, model: AuditedModel, diagnosis: Diagnosis) -> None:
    """If the value is only the end of a divergence, the finding says so."""
    if (origin := diagnosis.origin) is None:
        if diagnosis.from_data or diagnosis.verdict != "inconclusive":
            return
    elif not _may_come_of_large_weights(origin, model):
        return
    overflow = finding.summary.partition(", because ")[0]
    if explain_divergence(finding, model):
        finding.evidence.notes.append(f"In the end {overflow}.")


def _may_come_of_large_weights(origin: Origin, model: AuditedModel) -> bool:
    if origin.phase in ("input", "weights"):
        return False
    if (far := origin.far) is not None:
        return not far.argument and (not far.tensor or far.tensor in model.network.parameters)
    # A division by 0 also gives Inf, and a gradient grows as its divisor comes near that.
    overflowed = origin.output is not None and origin.output.infs > 0
    return overflowed and 0 not in origin.at_fault.values()


def add_last_clean(finding: Finding, update: Update | None, model: AuditedModel) -> None:
    if update is None or update.step < 0:
        return
    finding.evidence.last_clean_step, finding.evidence.last_clean_time = update.step, update.time
    if finding.HasField("global_step") and finding.global_step > 0 and model.updates.count:
        finding.evidence.last_clean_global_step = finding.global_step - 1


def describe_gradient(finding: Finding, step: MeasuredStep, *, born_here: bool) -> None:
    """What is known before any replay."""
    model, measured = step.model, step.measured
    reduces = bool(model.backend.wrapper_name)
    if measured.loss_scale is not None:
        finding.evidence.loss_scale = measured.loss_scale
    if born_here:
        ids = set(map(id, measured.suspects))
        suspects = [name for key, name in model.network.names.items() if key in ids]
        name_parameters(finding, model.bad_gradients(measured.suspects) or suspects)
        finding.summary = "the gradient was not finite" + " before it was reduced" * reduces
        finding.diagnosing, finding.verdict = True, "inconclusive"
        # Its norm is infinite, as that of huge finite values is too.
        if model.backend.values_cross_ranks or (reduces and not measured.certain):
            finding.role = ROLE_SUSPECT
        return
    name_parameters(finding, model.bad_gradients())
    finding.role = ROLE_RECEIVED
    finding.summary = "the reduced gradient is not finite"
    if not measured.suspects:
        finding.evidence.local_max = measured.local_max
        if (dtype := model.backend.wire_dtype) is not None:
            # The hook casts before it divides.
            share = torch.tensor(measured.local_max).to(dtype)
            finding.evidence.share_overflows = not is_finite(share)
