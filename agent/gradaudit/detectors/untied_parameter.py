"""Two names that the model tied to one parameter, and that hold two by the time that it trains."""

from gradaudit.detectors.base.detector import Detector
from gradaudit.detectors.base.findings import name_parameters, set_place
from gradaudit.hooks.ties import TIES
from gradaudit.model.audited import AuditedModel, MeasuredStep
from gradaudit.sites import Place, printable

KIND = "untied_parameter"


class UntiedParameter(Detector):
    follows = (Detector.after_backward,)

    def after_backward(self, step: MeasuredStep) -> None:
        self.rest(step.model)
        paths = step.model.network.module_paths() if TIES.any_broken() else {}
        for tie in TIES.broken(paths):
            names = [".".join(filter(None, (paths[id(m)], name))) for m, name in tie.places()]
            if not self.context.options.ignores(KIND, *names):
                self._report(step.model, names, Place(tie.broken_at), tie.broken_by)

    def _report(self, model: AuditedModel, names: list[str], place: Place, how: str) -> None:
        if not any(name in model.network.parameters for name in names):
            return
        if (finding := self.findings.once(KIND, model, tuple(names))) is None:
            return
        set_place(finding, place)
        name_parameters(finding, names)
        finding.cause.tensor = printable(names[-1])
        finding.summary = printable(f"{names[0]} and {names[1]} were tied, and train as two")
        finding.evidence.why = f"{how} has given each name a parameter of its own."
        finding.evidence.fix = "Tie them again after that line, and before building the optimizer."
        self.findings.publish(finding)
