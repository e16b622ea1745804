"""A gradient norm that leaves its rank's history. The auditor compares it with the peers'."""

import math
import statistics
from typing import TYPE_CHECKING

from gradaudit.watch.measurement import Measurement
from gradaudit.watch.model import AuditedModel
from gradaudit_protos.v1.ingest_pb2 import ROLE_SUSPECT

if TYPE_CHECKING:
    from gradaudit.detecting.context import Context

_WARM_UP = 8
_RATIO = 50.0


def report_spike(context: "Context", model: AuditedModel, reading: Measurement) -> None:
    norm = reading.local_norm / (reading.loss_scale or 1.0)
    if not math.isfinite(norm):
        return
    usual = statistics.median(model.norms) if len(model.norms) >= _WARM_UP else 0.0
    far = 0 < usual * _RATIO < norm and not context.options.ignores("gradient_spike")
    if far and model.spike_allowance.take(model.pulse.round):
        finding = context.new_finding(model, "gradient_spike", "warning")
        finding.role = ROLE_SUSPECT
        finding.summary = f"the gradient norm is {norm / usual:.0f} times its recent median"
        finding.evidence.norm, finding.evidence.usual_norm = norm, usual
        context.reporter.publish(finding)
    model.norms.append(norm)
