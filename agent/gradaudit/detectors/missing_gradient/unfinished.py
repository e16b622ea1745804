"""A backward that leaves some parameter without a gradient, so that DDP's reduction never ends."""

import weakref
from collections import Counter
from collections.abc import Callable

from torch import Tensor

from gradaudit import sites
from gradaudit.deadline import diagnosing
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.findings import name_parameters, set_place
from gradaudit.detectors.missing_gradient.cut_replay import replay_for_cut
from gradaudit.detectors.missing_gradient.cuts import Cut
from gradaudit.model.audited import AuditedModel
from gradaudit.sites import printable
from gradaudit.tensors import graph
from gradaudit_protos.v1.ingest_pb2 import Finding

# A backward that has missed the model this often belongs to another one, and is not walked again.
_MISSES = 3


class UnfinishedReductions:
    """A second backward may still finish the reduction, so the finding is held until it cannot."""

    def __init__(
        self, context: Context, audited_cuts: Callable[[list[Tensor]], list[Cut] | None]
    ) -> None:
        """`audited_cuts` gives None unless a deep audit has followed the step."""
        self._context = context
        self._audited_cuts = audited_cuts
        self._held: weakref.WeakKeyDictionary[AuditedModel, Finding] = weakref.WeakKeyDictionary()
        self._reported: weakref.WeakSet[AuditedModel] = weakref.WeakSet()
        # Once a second backward has finished a reduction, that is the script's habit. It then
        # pays neither for a replay nor for the disk until a finding is confirmed.
        self._withdrawn = 0
        self._misses: Counter[tuple[str, sites.Stack]] = Counter()

    def check(self, model: AuditedModel, roots: list[Tensor]) -> None:
        if model in self._reported:
            return
        caller = (model.key, sites.current_stack())
        if self._misses[caller] >= _MISSES and not model.backend.scans:
            return
        reached = set(map(id, graph.leaves_of(graph.nodes_behind(roots))))
        if reached.isdisjoint(model.network.names) and not model.backend.scans:
            self._misses[caller] += 1
            return
        # A reentrant checkpoint hides its parameters from the walk, but not their gradients.
        missing = [
            name
            for name, each in model.network.parameters.items()
            if id(each) not in reached
            and (each.grad is None or not each.grad.any())
            and not self._context.options.ignores("missing_gradient", name)
        ]
        if missing:
            self.withdraw(model)
            finding = self._held[model] = self._finding(model, missing)
            seconds = min(30.0, self._context.options.stall_seconds / 2)
            if not self._withdrawn:
                self._context.reporter.publish(finding, hold_seconds=seconds)
                self._context.reporter.wait_until_spooled()

    def has_any(self) -> bool:
        return bool(self._held)

    def withdraw(self, model: AuditedModel) -> None:
        if self._held and (finding := self._held.pop(model, None)):
            self._context.reporter.withdraw(finding)
            self._withdrawn += 1

    def confirm(self, model: AuditedModel) -> bool:
        """Return whether there was a finding to confirm."""
        if not self._held or (finding := self._held.pop(model, None)) is None:
            return False
        self._reported.add(model)
        self._context.findings.publish_safely(finding)
        return True

    def _finding(self, model: AuditedModel, missing: list[str]) -> Finding:
        finding = self._context.findings.new("missing_gradient", model)
        finding.severity = "error"
        parameters = [model.network.parameters[name] for name in missing]
        audited = self._audited_cuts(parameters)
        cut = audited[0] if audited else None
        if audited is None and not self._withdrawn:
            with diagnosing():
                cut = replay_for_cut(self._context, model, parameters)
        name = printable(missing[0] if cut is None else model.network.names[id(cut.parameters[0])])
        name_parameters(finding, missing)
        finding.cause.tensor = name
        finding.summary = f"{name} got no gradient, so DDP's reduction never finished"
        finding.evidence.why = "DDP waits for a gradient of every parameter, on every rank."
        if cut is None:
            finding.evidence.fix = (
                "Use every parameter on every step, freeze the ones that are not trained, or pass"
                " `find_unused_parameters=True`."
            )
        else:
            finding.cause.op = cut.op
            set_place(finding, cut.place)
            finding.evidence.fix = f"Remove the `{cut.op}`, or freeze these parameters."
        return finding
