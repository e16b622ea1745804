"""Whether a run's own updates have made its gradient grow from step to step."""

import math
import statistics
from collections.abc import Sequence

from torch.optim import Optimizer

from gradaudit import sites
from gradaudit.detectors.base.moments import Moment
from gradaudit.hooks import built
from gradaudit.model.audited import AuditedModel
from gradaudit.model.updates import rate_as_number
from gradaudit_protos.v1.ingest_pb2 import Finding

# A norm is raised at this many times the run's median. It has diverged at that many times, if it
# went on growing by so much after it was first raised.
_RAISED, _DIVERGED, _STILL_GROWING = 3.0, 1000.0, 10.0
# Adam and its kin move each weight by about the rate, so a lower one cannot blow weights up.
_LEAST_ADAPTIVE_RATE = 0.03


def explain_divergence(finding: Finding, model: AuditedModel) -> bool:
    """Return whether the run has diverged. If so, the finding now says that."""
    update = model.updates.last
    if update is None or (optimizer := update.optimizer()) is None:
        return False
    peaks: dict[int, float] = {}
    for step, norm in model.course:
        peaks[step] = max(norm, peaks.get(step, 0.0))
    steps, norms = list(peaks), list(peaks.values())
    start, usual = _climb(norms)
    climb, rate = norms[start:], max(filter(None, map(rate_as_number, update.rates)), default=0.0)
    if len(climb) < 2 or not max(climb[-2:]) > max(_DIVERGED * usual, _STILL_GROWING * climb[0]):
        return False
    if not _can_move_far(optimizer, rate, max(climb)):
        return False
    born, name = Moment.earlier(model, steps[start]), type(optimizer).__name__
    line = built.of(optimizer).line or sites.user_line(update.stack)
    evidence, divergence = finding.evidence, finding.evidence.divergence
    divergence.step, divergence.learning_rate, divergence.optimizer = born.step, rate, name
    if born.global_step is not None:
        divergence.global_step = born.global_step
    if site := sites.to_site(line):
        divergence.site.CopyFrom(site)
    since = born.step if born.global_step is None else born.global_step
    finding.summary = f"the run diverged from step {since}, at a learning rate of {rate:.3g}"
    finite = [each for each in climb if math.isfinite(each)]
    reached = f"to {max(finite):.3g} in {len(finite):,} steps" if len(finite) > 1 else "past 1e19"
    evidence.why = sites.printable(
        f"The gradient norm grew from {usual:.3g} {reached}, with the updates of the {name} at"
        f" {sites.short(line)}. This step's batch is not to blame."
    )
    evidence.fix = (
        "Lower the learning rate, warm it up or clip the gradient. Inputs or targets that are not"
        " normalised, and a loss that is a sum, each call for a far lower rate."
    )
    evidence.ClearField("samples")
    return True


def _climb(norms: Sequence[float]) -> tuple[int, float]:
    """Where the last run of raised norms begins, and the median of those before it."""
    for at in reversed(range(len(norms))):
        usual = statistics.median_low([*filter(None, norms[: at + 1])] or [math.inf])
        if norms[at] <= _RAISED * usual and math.isfinite(norms[at]):
            return at + 1, usual
    return len(norms), math.inf


def _can_move_far(optimizer: Optimizer, rate: float, norm: float) -> bool:
    """Otherwise something else has made the weights grow, such as the script's own writes."""
    adaptive = "eps" in optimizer.defaults or "betas" in optimizer.defaults
    return rate >= _LEAST_ADAPTIVE_RATE if adaptive else rate * norm >= 1
