"""The findings of deep audits. A fault that recurs is one finding with a count."""

from collections.abc import Hashable

from torch import Tensor

from gradaudit import sites
from gradaudit.detecting.context import Context, name_parameters, set_place, set_saved_site
from gradaudit.detectors.missing_gradient.cuts import Cut
from gradaudit.detectors.silent_mutation.mutations import Saved
from gradaudit.detectors.unregistered_parameter import Stray
from gradaudit.origins.hints import WRITE_FIXES
from gradaudit.sites import printable
from gradaudit.torch_internals.tensors import storage_key
from gradaudit.values import describe
from gradaudit.watch.model import AuditedModel
from gradaudit_protos.v1.ingest_pb2 import Finding

_MAX_FINDINGS = 64


class DeepFindings:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._known: dict[Hashable, Finding] = {}

    def _first(
        self, key: Hashable, model: AuditedModel, kind: str, step: int | None = None
    ) -> Finding | None:
        """A new finding to fill in, or None after counting a known one."""
        if known := self._known.get((kind, key)):
            self._context.count_again(known, model)
        elif len(self._known) < _MAX_FINDINGS:
            finding = self._context.new_finding(model, kind, "warning", step)
            return self._known.setdefault((kind, key), finding)
        return None

    def mutation(self, model: AuditedModel, saved: Saved, tensor: Tensor) -> None:
        context, write = self._context, saved.write
        named = context.tensor_named(saved.storage)
        named = named or context.tensor_named(storage_key(tensor))
        name = printable(named[1]) if named else None
        if context.options.ignores("silent_mutation", name, write.place.module if write else None):
            return
        key = sites.user_line(write.place.stack) if write else None
        step = context.recorder.step_of(saved.node_number)
        finding = self._first(key, model, "silent_mutation", step)
        if finding is None:
            return
        evidence = finding.evidence
        set_saved_site(finding, saved.stack)
        if name is not None:
            finding.cause.tensor = name
        if write is not None:
            finding.cause.writer = write.writer
            set_place(finding, write.place)
            how = f"at {sites.short(sites.user_line(write.place.stack))}"
            if write.op is not None:
                finding.cause.op = write.op
        else:
            if saved.shared:
                finding.cause.writer = "user"
                evidence.notes.append("Its memory is shared with NumPy or another library.")
            lines = [
                sites.user_line(s) for s in saved.between or (saved.stack, sites.current_stack())
            ]
            evidence.between.extend(site for line in lines if (site := sites.to_site(line)))
            how = f"between {sites.short(lines[0])} and {sites.short(lines[1])}"
        saver = sites.short(sites.user_line(saved.stack))
        finding.summary = printable(f"{name or 'a tensor'} that {saver} saved was changed {how}")
        evidence.why = "PyTorch did not notice, so backward used the new values and is wrong."
        evidence.fix = WRITE_FIXES[write.writer if write else "user"]
        evidence.operands.append(describe(tensor, "saved tensor"))
        context.reporter.publish(finding)

    def cut(self, cut: Cut, *, stale: bool) -> None:
        """With `stale`, backwards that were not audited may have given it a gradient since."""
        context = self._context
        model = next(m for m in context.models.values() if id(cut.parameters[0]) in m.names)
        names = [
            name
            for each in cut.parameters
            if (name := model.names.get(id(each))) is not None
            and not context.options.ignores("missing_gradient", name, cut.place.module)
            and not (stale and each.grad is not None and each.grad.any())
        ]
        step = max(0, model.step - (not model.syncing))
        key = sites.user_line(cut.place.stack)
        if not names or (finding := self._first(key, model, "missing_gradient", step)) is None:
            return
        name_parameters(finding, names)
        set_place(finding, cut.place)
        finding.cause.op, finding.cause.tensor = cut.op, printable(names[0])
        finding.summary = printable(f"{cut.op} cuts {names[0]} off from the loss")
        finding.evidence.why = "Its value is used in forward, but no gradient can come back to it."
        finding.evidence.fix = (
            "Keep the path differentiable, or freeze these parameters with `requires_grad_(False)`."
        )
        context.reporter.publish(finding)

    def unregistered(self, stray: Stray) -> None:
        if self._context.options.ignores("unregistered_parameter", stray.place.module):
            return
        key = sites.user_line(stray.place.stack) or stray.place.module
        if (finding := self._first(key, stray.model, "unregistered_parameter")) is None:
            return
        set_place(finding, stray.place)
        finding.summary = f"a layer {stray.how}, so DDP does not know its parameters"
        finding.evidence.why = "Its gradients are never averaged, and no optimizer may have it."
        finding.evidence.fix = (
            "Build it in `__init__`, before DDP wraps the model, and keep it as an attribute or"
            " in an `nn.ModuleList`."
        )
        finding.evidence.operands.append(describe(stray.parameter, "parameter"))
        self._context.reporter.publish(finding)
