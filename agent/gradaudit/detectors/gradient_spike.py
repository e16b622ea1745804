"""A gradient norm that leaves its own history. Where there are peers, the auditor compares them."""

import math
import statistics
from collections import defaultdict, deque
from dataclasses import dataclass, field

from gradaudit.detecting.context import Context
from gradaudit.detecting.detector import Detector, OptimizerStep
from gradaudit.detecting.token_bucket import TokenBucket
from gradaudit.watch.model import AuditedModel, MeasuredStep
from gradaudit_protos.v1.ingest_pb2 import ROLE_SUSPECT

_WARM_UP = 8
_HISTORY = 32
_RATIO = 50.0
# With no peer to compare with, it must stand out further, also from all that the run has seen.
_RATIO_ALONE = 1000.0
_RATIO_TO_LARGEST = 10.0


@dataclass(slots=True)
class _History:
    norms: deque[float] = field(default_factory=lambda: deque(maxlen=_HISTORY))
    largest: float = 0.0
    allowance: TokenBucket = field(default_factory=lambda: TokenBucket(10, rounds_per_token=100))
    # With no wrapper, the latest backward of a step that may have more.
    unjudged: MeasuredStep | None = None


class GradientSpike(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._histories: dict[AuditedModel, _History] = defaultdict(_History)

    def after_backward(self, step: MeasuredStep) -> None:
        history = self._histories[step.model]
        if step.model.backend.wrapper_name:
            self._judge(step, history)
            return
        before, history.unjudged = history.unjudged, step
        if before is not None and before.number != step.number and step.model.updates.last is None:
            self._judge(before, history)

    def before_update(self, update: OptimizerStep) -> None:
        for model, _ in update.models:
            history = self._histories[model]
            step, history.unjudged = history.unjudged, None
            if step is not None:
                self._judge(step, history)

    def model_removed(self, model: AuditedModel) -> None:
        self._histories.pop(model, None)

    def _judge(self, step: MeasuredStep, history: _History) -> None:
        norm, alone = step.norm, not step.model.backend.wrapper_name
        if not step.healthy or not math.isfinite(norm):
            return
        usual = statistics.median(history.norms) if len(history.norms) >= _WARM_UP else 0.0
        bound = max(usual * _RATIO_ALONE, history.largest * _RATIO_TO_LARGEST) if alone else 0.0
        far = usual > 0 and norm > max(usual * _RATIO, bound)
        wanted = far and not self.context.options.ignores("gradient_spike")
        if wanted and history.allowance.take(step.model.round):
            self._report(step, usual, history)
        history.norms.append(norm)
        history.largest = max(history.largest, norm)

    def _report(self, step: MeasuredStep, usual: float, history: _History) -> None:
        finding = self.findings.new("gradient_spike", step.model, step.number)
        if step.model.backend.wrapper_name:
            finding.role = ROLE_SUSPECT
        finding.summary = f"the gradient norm is {step.norm / usual:.0f} times its recent median"
        finding.evidence.norm, finding.evidence.usual_norm = step.norm, usual
        finding.evidence.norm_history[:] = history.norms
        self.findings.publish(finding)
