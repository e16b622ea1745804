"""What the agent gives to every detector."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gradaudit.detectors.base.findings import Findings
from gradaudit.model.registry import Models
from gradaudit.options import Options
from gradaudit.record.recorder import Recorder
from gradaudit.report.link import Link

if TYPE_CHECKING:
    from gradaudit.report.reporter import Reporter


@dataclass(slots=True)
class Context:
    options: Options
    link: Link
    findings: Findings
    models: Models
    recorder: Recorder
    # The fault of each capsule that this process has saved, by its finding's id.
    capsules: dict[str, str] = field(default_factory=dict)

    @property
    def reporter(self) -> Reporter:
        return self.link.reporter
