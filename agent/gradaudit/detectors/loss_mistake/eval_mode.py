"""A model that is updated in eval mode, in which dropout and batch normalisation act otherwise."""

from collections.abc import Iterator

from torch import nn

from gradaudit import sites
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Detector
from gradaudit.detectors.base.findings import set_place
from gradaudit.detectors.loss_mistake.mistake import KIND
from gradaudit.model.audited import AuditedModel
from gradaudit.model.registry import AuditedOptimizer
from gradaudit.sites import Place, Stack

_SHORTEST_GAP, _LONGEST_GAP = 61, 1021
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class EvalMode(Detector):
    """It looks at one step in many, since `train()` is mostly forgotten after an evaluation."""

    follows = (Detector.before_forward, Detector.after_update)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # For each model in eval mode: its round then, and the line that called it.
        self._called: dict[AuditedModel, tuple[int, Stack]] = {}

    def before_forward(self, model: AuditedModel) -> None:
        called = self._called.get(model)
        for root in model.network.roots:
            if not root.training and (called is None or model.round - called[0] < _SHORTEST_GAP):
                self._called[model] = called or (model.round, sites.current_stack())
                return
        self._look_later(model)

    def after_update(self, update: AuditedOptimizer) -> None:
        for model in update.models:
            if (called := self._called.get(model)) is not None:
                self._report(model, called[1])

    def model_removed(self, model: AuditedModel) -> None:
        self._called.pop(model, None)

    def _look_later(self, model: AuditedModel) -> None:
        self._called.pop(model, None)
        self.rest(model, min(max(_SHORTEST_GAP, model.rounds // 2), _LONGEST_GAP))

    def _report(self, model: AuditedModel, stack: Stack) -> None:
        del self._called[model]
        self.rest(model)
        roots = [root for root in model.network.roots if not root.training]
        layers = sorted({kind for root in roots for kind in _changed_by_eval(root)})
        if not layers or self.context.options.ignores(KIND):
            return
        if finding := self.findings.once(KIND, model, model.key, model.measured_step):
            finding.severity = "info"
            finding.summary = f"the model trains in eval mode, and has {' and '.join(layers)}"
            finding.evidence.why = (
                "In eval mode dropout drops nothing, and batch normalisation neither uses the"
                " batch's statistics nor updates its own."
            )
            finding.evidence.fix = "Unless you mean that, call `model.train()` before this line."
            set_place(finding, Place(stack))
            self.findings.publish(finding)


def _changed_by_eval(root: nn.Module) -> Iterator[str]:
    for layer in root.modules():
        if isinstance(layer, _DROPOUTS) and not layer.training and layer.p > 0:
            yield "dropout"
        elif isinstance(layer, _BATCH_NORMS) and not layer.training and layer.track_running_stats:
            yield "batch normalisation"
