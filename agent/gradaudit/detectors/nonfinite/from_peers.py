"""Where values pass between ranks unseen, holding one does not make a rank its origin."""

from gradaudit.model.audited import AuditedModel
from gradaudit_protos.v1.ingest_pb2 import ROLE_RECEIVED, Finding


def blame_only_if_shown(finding: Finding, model: AuditedModel) -> None:
    """For a value that is found in the weights, or in gradients that were finite after backward."""
    if not model.backend.reduces_later or finding.verdict == "reproduced":
        return
    finding.role = ROLE_RECEIVED
    finding.ClearField("cause")
    finding.evidence.ClearField("stack")
