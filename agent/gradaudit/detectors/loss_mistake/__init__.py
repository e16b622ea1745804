"""A loss that is built in a way that is almost never meant."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from gradaudit import sites
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.deep import Audit, DeepDetector, Operation
from gradaudit.detectors.base.detector import Backward
from gradaudit.detectors.base.findings import set_place
from gradaudit.detectors.loss_mistake import broadcasts, probabilities
from gradaudit.detectors.loss_mistake.mistake import KIND, Mistake
from gradaudit.model.audited import AuditedModel
from gradaudit.sites import Place
from gradaudit.tensors import graph
from gradaudit.torch_internals.tensors import node_of

_FINDERS = {
    **dict.fromkeys(probabilities.LOSSES, probabilities.find),
    **dict.fromkeys(broadcasts.LOSSES | broadcasts.DIFFERENCES, broadcasts.find),
}
_MOST_SUSPECTS = 64


class _Suspect(NamedTuple):
    node: Node
    mistake: Mistake
    place: Place


class LossMistake(DeepDetector):
    """Only a loss that a backward starts from counts. One that is merely logged does no harm."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._audit: Audit | None = None
        self._suspects: list[_Suspect] = []

    def audit_began(self, audit: Audit) -> None:
        self._audit = None if self.context.options.ignores(KIND) else audit

    def audit_ended(self) -> None:
        self._audit, self._suspects = None, []
        self.set_busy(False)

    def after_operation(self, operation: Operation, outputs: list[Tensor], result: Any) -> None:
        name, inputs = operation.name, operation.inputs
        if self._audit is None or not (inputs and outputs):
            return
        if (find := _FINDERS.get(name)) is None or (node := node_of(outputs[0])) is None:
            return
        if len(self._suspects) < _MOST_SUSPECTS and (mistake := find(operation, outputs[0])):
            self._suspects.append(_Suspect(node, mistake, self._audit.place()))
            self.set_busy(True)

    def before_backward(self, backward: Backward) -> None:
        if self._audit is None or not self._suspects:
            return
        reached = set(graph.nodes_behind(backward.roots))
        errors = broadcasts.errors_among(reached)
        for suspect in self._suspects:
            if suspect.node in (errors if suspect.mistake.if_an_error else reached):
                self._report(self._audit.model, suspect)
        self._suspects = [each for each in self._suspects if each.node not in reached]

    def _report(self, model: AuditedModel, suspect: _Suspect) -> None:
        place, mistake = suspect.place, suspect.mistake
        if self.context.options.ignores(KIND, place.module):
            return
        if finding := self.findings.once(KIND, model, sites.user_line(place.stack)):
            set_place(finding, place)
            finding.summary, finding.evidence.why, finding.evidence.fix = mistake[:3]
            self.findings.publish(finding)
