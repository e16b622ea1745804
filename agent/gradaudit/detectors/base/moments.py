"""When a fault was born, for a detector that is sure of it only some steps later."""

from typing import NamedTuple

from gradaudit.model.audited import AuditedModel
from gradaudit_protos.v1.ingest_pb2 import Finding


class Moment(NamedTuple):
    step: int
    global_step: int | None

    @classmethod
    def of_update(cls, model: AuditedModel) -> "Moment":
        """The step whose update is about to be made, by the first or a further optimizer."""
        global_step, last = model.global_step(exactly=False), model.updates.last
        if global_step and last is not None and last.step >= model.measured_step:
            global_step -= 1
        return cls(model.measured_step, global_step)

    def stamp(self, finding: Finding) -> None:
        finding.step = self.step
        finding.ClearField("global_step")
        if self.global_step is not None:
            finding.global_step = self.global_step
