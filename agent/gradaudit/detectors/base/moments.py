"""When a fault was born, for a detector that is sure of it only some steps later."""

import math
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

    @classmethod
    def earlier(cls, model: AuditedModel, step: int) -> "Moment":
        """One of the model's steps so far. Under a wrapper, an update may take several."""
        now, back = model.global_step(exactly=False), model.step - step
        if model.backend.wrapper_name and model.step:
            back = math.ceil(back * min(1, model.updates.count / model.step))
        return cls(step, None if now is None else max(0, now - back))

    def stamp(self, finding: Finding) -> None:
        finding.step = self.step
        finding.ClearField("global_step")
        if self.global_step is not None:
            finding.global_step = self.global_step
