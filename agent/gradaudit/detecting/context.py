"""What every detector needs from the agent, and the findings that they fill in."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from gradaudit import sites
from gradaudit.launch import Launch
from gradaudit.options import Options
from gradaudit.report.reporter import Reporter
from gradaudit.sites import Place, Stack, printable
from gradaudit.torch_internals.tensors import storage_key
from gradaudit.watch.model import AuditedModel
from gradaudit.watch.recorder import Recorder
from gradaudit_protos.v1.ingest_pb2 import ROLE_ORIGIN, Finding

_NAMED_PARAMETERS = 16


@dataclass(slots=True)
class Context:
    options: Options
    reporter: Reporter
    recorder: Recorder
    models: dict[int, AuditedModel]
    optimizers: "weakref.WeakSet[Optimizer]"
    launch: Launch | None
    capsules: int = 0

    def new_finding(
        self, model: AuditedModel, kind: str, severity: str, step: int | None = None
    ) -> Finding:
        """A finding born in the step under way, or in an earlier `step`."""
        step = model.step if step is None else step
        global_step = model.global_step(self.optimizers)
        if global_step is not None and step < model.step:
            updated_since = model.last_update is not None and model.last_update.step >= step
            global_step -= updated_since
        finding = Finding(
            kind=kind,
            severity=severity,
            role=ROLE_ORIGIN,
            model=model.pulse.model.key,
            round=model.pulse.round,
            last_round=model.pulse.round,
            step=step,
            global_step=global_step,
            count=1,
        )
        finding.evidence.norm_history.extend(model.norms)
        return finding

    def count_again(self, finding: Finding, model: AuditedModel) -> None:
        """The same fault has touched the step under way."""
        same_model = finding.model == model.pulse.model.key
        if same_model and finding.last_round < model.pulse.round:
            finding.count += 1
            finding.last_round = model.pulse.round
            self.reporter.publish(finding, at_once=False)

    def module_paths(self) -> dict[int, str]:
        return {k: v for model in self.models.values() for k, v in model.module_paths().items()}

    def tensor_named(self, storage: int) -> tuple[AuditedModel, str, Tensor] | None:
        """The parameter or buffer that lives in this storage, if just one does."""
        found = [
            (model, name, tensor)
            for model in self.models.values()
            for name, tensor in model.named_tensors().items()
            if storage_key(tensor) == storage
        ]
        return found[0] if len(found) == 1 else None


def name_parameters(finding: Finding, parameters: Sequence[str]) -> None:
    finding.evidence.parameters[:] = map(printable, parameters[:_NAMED_PARAMETERS])
    finding.evidence.parameter_count = len(parameters)


def set_place(finding: Finding, place: Place) -> None:
    if site := sites.to_site(sites.user_line(place.stack)):
        finding.cause.site.CopyFrom(site)
    if place.module is not None:
        finding.cause.module = printable(place.module)
    del finding.evidence.stack[:]
    finding.evidence.stack.extend(sites.to_sites(place.stack))


def set_saved_site(finding: Finding, stack: Stack) -> None:
    if site := sites.to_site(sites.user_line(stack)):
        finding.cause.saved_site.CopyFrom(site)
