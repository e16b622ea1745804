"""Parameters that take part in a model's forward although its wrapper or optimizer lacks them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradaudit import sites
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.deep import Audit, DeepDetector, Operation
from gradaudit.detectors.base.detector import Backward
from gradaudit.detectors.base.findings import set_place
from gradaudit.hooks import built
from gradaudit.model.audited import AuditedModel
from gradaudit.model.network import Network
from gradaudit.sites import Place
from gradaudit.tensors import graph, nested
from gradaudit.tensors.operands import describe


class _Stray(NamedTuple):
    parameter: Tensor
    model: AuditedModel
    # The line that built it, and the module that used it.
    place: Place
    how: str


class UnregisteredParameter(DeepDetector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._audit: Audit | None = None
        self._forward_began = 0
        self._strays: list[_Stray] = []
        # Parameters that this audit has looked at. They are held so that their ids stay theirs.
        self._judged: dict[int, Tensor] = {}

    def audit_began(self, audit: Audit) -> None:
        if not audit.model.backend.audits_deeply():
            return
        self._audit = audit
        self.set_busy(True)

    def audit_ended(self) -> None:
        self._audit, self._strays, self._judged = None, [], {}
        self.set_busy(False)

    def model_entered(self, model: AuditedModel, intercepted: bool) -> None:
        self._forward_began = built.now()

    def before_operation(self, operation: Operation) -> None:
        audit = self._audit
        if audit is None or not audit.calling or not torch.is_grad_enabled():
            return
        for tensor in operation.inputs:
            unseen = isinstance(tensor, nn.Parameter) and id(tensor) not in self._judged
            if unseen and tensor.requires_grad:
                self._judged[id(tensor)] = tensor
                if not self._is_trained(tensor):
                    self._classify(audit, tensor)

    def _is_trained(self, parameter: Tensor) -> bool:
        models = self.context.models
        return id(parameter) in models.by_parameter or any(
            m.backend.trains(parameter) for m in models
        )

    def _classify(self, audit: Audit, parameter: Tensor) -> None:
        model = audit.calling[-1]
        moment, line, _ = built.of(parameter)
        if any(each is parameter for each in model.network.named_tensors().values()):
            how = f"was added to the model after {model.backend.wrapper_name} wrapped it"
        elif _in_plain_container(model.network, parameter):
            how = "is kept in a plain list or dict"
        elif moment > self._forward_began:
            how = "is built inside forward"
        else:  # Another model's, or a loss's.
            return
        place = Place((line,) if line else (), audit.place().module)
        self._strays.append(_Stray(parameter, model, place, how))

    def before_backward(self, backward: Backward) -> None:
        if self._strays:
            reached = set(map(id, graph.leaves_of(graph.nodes_behind(backward.roots))))
            for stray in [each for each in self._strays if id(each.parameter) in reached]:
                self._report(stray)
            self._strays = [each for each in self._strays if id(each.parameter) not in reached]

    def _report(self, stray: _Stray) -> None:
        if self.context.options.ignores("unregistered_parameter", stray.place.module):
            return
        place = sites.user_line(stray.place.stack) or stray.place.module
        if (finding := self.findings.once("unregistered_parameter", stray.model, place)) is None:
            return
        set_place(finding, stray.place)
        if wrapper := stray.model.backend.wrapper_name:
            finding.summary = f"a layer {stray.how}, so {wrapper} does not know its parameters"
            finding.evidence.why = "Its gradients are never averaged, and no optimizer may have it."
            before = f"{wrapper} wraps the model"
        else:
            finding.summary = f"a layer {stray.how}, so no optimizer has its parameters"
            finding.evidence.why = "It gets gradients, and is never trained."
            before = "the optimizer is built"
        finding.evidence.fix = (
            f"Build it in `__init__`, before {before}, and keep it as an attribute or in an"
            " `nn.ModuleList`."
        )
        finding.evidence.operands.append(describe(stray.parameter, "parameter"))
        self.findings.publish(finding)


def _in_plain_container(network: Network, parameter: Tensor) -> bool:
    for module in network.modules():
        for value in vars(module).values():
            if isinstance(value, list | tuple | dict) and value:
                for held in nested.find(value, nn.Module | nn.Parameter, depth=2):
                    owned = held.parameters() if isinstance(held, nn.Module) else (held,)
                    if any(each is parameter for each in owned):
                        return True
    return False
