"""A value that is born after a finite backward: in the script's own code, or in its optimizer."""

import torch

from gradaudit.deadline import Deadline
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.findings import name_parameters
from gradaudit.detectors.nonfinite import wording
from gradaudit.detectors.nonfinite.from_peers import blame_only_if_shown
from gradaudit.diagnose.origins.earlier import Provenance, Walk
from gradaudit.diagnose.origins.origin import Origin
from gradaudit.diagnose.origins.search import Diagnosis
from gradaudit.diagnose.origins.step import Step
from gradaudit.model.audited import AuditedModel
from gradaudit.sites import printable
from gradaudit.torch_internals.tensors import local_part, storage_key
from gradaudit_protos.v1.ingest_pb2 import ROLE_SUSPECT, Finding


def bad_gradient_finding(context: Context, model: AuditedModel, names: list[str]) -> Finding:
    finding = context.findings.new("nonfinite", model, model.measured_step)
    gradient, name = model.network.parameters[names[0]].grad, names[0]
    if gradient is not None:
        name = model.backend.name_where_not_finite(name, local_part(gradient))
    finding.summary = (
        f"the gradient of {printable(name)} was finite after backward, and not at the update"
    )
    finding.verdict, finding.cause.phase = "inconclusive", "after_backward"
    finding.evidence.fix = "Check the code that changes gradients between backward and the update."
    if gradient is not None:
        local = local_part(gradient)
        provenance = walk(context, model).provenance_of(storage_key(local), values=local.numel())
        _tell(context, finding, provenance, [name, *names[1:]])
        if provenance.largest_sent is not None:  # If all ranks say so, the sum has overflowed.
            finding.evidence.local_max = provenance.largest_sent
    if model.backend.replay_group is not None and finding.verdict != "reproduced":
        finding.role = ROLE_SUSPECT  # Operations on DTensors, as in clipping, spread it unseen.
    blame_only_if_shown(finding, model)
    return finding


def follow_weight(
    context: Context, model: AuditedModel, finding: Finding, names: list[str], *, suspected: bool
) -> None:
    """Name the script's line that wrote it, if the log has it. If `suspected`, say why not."""
    local = local_part(model.network.parameters[names[0]])
    provenance = walk(context, model).provenance_of_weight(local)
    if suspected or provenance.origin is not None:
        name = model.backend.name_where_not_finite(names[0], local)
        _tell(context, finding, provenance, [name, *names[1:]])


def follows_the_gradients(origin: Origin, step: Step) -> bool:
    """Whether a gradient that the script set became non-finite after `torch.autograd.grad`."""
    lines = [entry.stack[:1] for entry in step.entries]
    calls = [at for at, entry in enumerate(step.entries) if entry.target is torch.autograd.grad]
    if step.loss is None or not calls or origin.phase != "forward":
        return False
    line = origin.place.stack[:1]
    return line in lines[calls[-1] + 1 :] and line not in lines[: calls[-1]]


def _tell(context: Context, finding: Finding, provenance: Provenance, names: list[str]) -> None:
    name_parameters(finding, names)
    log = context.recorder.log
    if provenance.origin is not None and provenance.origin.op is not None:
        del finding.evidence.operands[:], finding.evidence.notes[:]
        finding.evidence.ClearField("optimizer_state")
        wording.write_into(finding, diagnosis_of(provenance, names[0]))
        finding.cause.tensor = printable(names[0])
    elif provenance.received:
        finding.role = ROLE_SUSPECT
        finding.evidence.notes.append("The value came to this rank through a collective.")
    elif provenance.doubt or log.phase.cut_short:
        doubt = provenance.doubt or "the operations there are too many to record in every step"
        finding.evidence.notes.append(printable(f"No line is named: {doubt}."))
        log.budget.lift()


def walk(context: Context, model: AuditedModel) -> Walk:
    backends = [each.backend for each in context.models]
    deadline = Deadline(context.options.diagnose_seconds)
    return Walk(context.recorder.log, backends, model.backend.device, deadline)


def diagnosis_of(provenance: Provenance, end: str) -> Diagnosis:
    return Diagnosis("reproduced", provenance.origin, (*provenance.path, end))
