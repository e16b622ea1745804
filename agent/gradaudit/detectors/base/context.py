"""What the agent gives to every detector."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from gradaudit.detectors.base.findings import Findings
from gradaudit.model.audited import AuditedModel
from gradaudit.model.registry import Models
from gradaudit.options import Options
from gradaudit.record.log import StepRecord
from gradaudit.record.recorder import Recorder
from gradaudit.report.link import Link

if TYPE_CHECKING:
    from gradaudit.capsule.start.first_step import FirstStep
    from gradaudit.report.reporter import Reporter


class Schedule(Protocol):
    """Which detector gets which events. `Detector` has the methods to call."""

    def rest(self, detector: Any, model: AuditedModel, rounds: float) -> None: ...
    def wake(self, detector: Any, model: AuditedModel) -> None: ...
    def set_busy(self, detector: Any, busy: bool) -> None: ...


@dataclass(slots=True)
class Context:
    options: Options
    link: Link
    findings: Findings
    models: Models
    recorder: Recorder
    # The record of the step that is being judged: the log, or for a late verdict a copy of it.
    record: StepRecord
    schedule: Schedule = field(init=False)
    # For a detector whose own work has not fitted on the device.
    memory_ran_out: Callable[[], None] = field(init=False)
    # Have this model's next step audited in depth.
    audit_soon: Callable[[AuditedModel], None] = field(init=False)
    # Once a model has had `options.steps` updates. It does not return.
    end_job: Callable[[], None] = field(init=False)
    # How many backwards have been measured.
    backwards: int = 0
    # The fault of each capsule that this process has saved, by its finding's id.
    capsules: dict[str, str] = field(default_factory=dict)
    # What a capsule compares a faulty step with.
    first_steps: dict[AuditedModel, FirstStep] = field(default_factory=dict)

    @property
    def reporter(self) -> Reporter:
        return self.link.reporter
