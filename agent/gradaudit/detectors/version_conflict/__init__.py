"""PyTorch's in-place error, which names neither the tensor nor the line that wrote it."""

import re
import traceback
from collections.abc import Sequence

from torch import Tensor

from gradaudit import sites, torch_internals
from gradaudit.deadline import diagnosing
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Detector
from gradaudit.detectors.base.findings import set_place, set_saved_site
from gradaudit.detectors.base.write_fixes import WRITE_FIXES
from gradaudit.detectors.version_conflict import search
from gradaudit.detectors.version_conflict.search import CONFLICT, VERSIONS, Answer, Stale
from gradaudit.model.audited import AuditedModel
from gradaudit.record.entries import Entry
from gradaudit.sites import Place, printable
from gradaudit.tensors.operands import describe
from gradaudit_protos.v1.ingest_pb2 import Finding

_REFUSED_WRITE = re.compile(
    r"is a view and (is being|its base .* has been) modified inplace"
    r"|leaf Variable that requires grad is being used in an in-place"
    r"|view was created in no_grad mode and is being modified inplace"
)


class VersionConflict(Detector):
    follows = ()

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._known: dict[tuple[sites.Stack, str], Finding] = {}

    def forward_failed(self, model: AuditedModel, error: BaseException) -> None:
        self.error_raised(error, [])
        self.backward_failed([], error)

    def error_raised(self, error: BaseException, operands: list[Tensor]) -> None:
        """PyTorch refuses some writes at once, so the line is the one that raised."""
        refused = isinstance(error, RuntimeError) and _REFUSED_WRITE.search(str(error))
        if not refused or not self.context.models or hasattr(error, "_gradaudit"):
            return
        setattr(error, "_gradaudit", True)  # noqa: B010
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        stack, model = sites.current_stack(frame), self._latest_model()
        if finding := self.findings.once("version_conflict", model, stack):
            paths = self.context.models.module_paths()
            modules = (sites.module_of(each, paths) for each in sites.frames(frame))
            set_place(finding, Place(stack, next((m for m in modules if m is not None), None)))
            finding.cause.writer = "user"
            finding.summary = "PyTorch has refused to let a tensor be written in place"
            finding.evidence.why = printable(str(error).partition(". ")[0].rstrip(".") + ".")
            finding.evidence.fix = WRITE_FIXES["user"]
            self.findings.publish_safely(finding)

    def backward_failed(self, roots: Sequence[Tensor], error: BaseException) -> None:
        text = str(error)
        if CONFLICT not in text or not self.context.models or hasattr(error, "_gradaudit"):
            return
        setattr(error, "_gradaudit", True)  # noqa: B010
        # A script that catches the error meets it on every step.
        key = (sites.current_stack(), VERSIONS.sub("", text))
        if (finding := self._known.get(key)) is None:
            with diagnosing():
                finding = self._known[key] = self._diagnose(text, list(roots))
        else:
            finding.count += 1
            self.findings.publish(finding, at_once=False)
        _add_note(error, f"gradaudit: {finding.summary}. {finding.evidence.fix}".strip())

    def model_removed(self, model: AuditedModel) -> None:
        self._known = {key: each for key, each in self._known.items() if each.model != model.key}

    def _diagnose(self, text: str, roots: list[Tensor]) -> Finding:
        context = self.context
        replayable = torch_internals.has(torch_internals.REPLAY)
        stale = search.find_stale(roots, text) if replayable else None
        entry = self._entry_of(stale)
        call = context.recorder.log.call_before(stale.node_number) if stale else None
        model, step = call or (self._latest_model(), None)
        finding = self.findings.new("version_conflict", model, step)
        finding.summary = "a tensor that backward needs was written in place"
        finding.diagnosing = True
        if versions := VERSIONS.search(text):
            evidence = finding.evidence
            evidence.current_version, evidence.saved_version = map(int, versions.groups())
        self.findings.publish_safely(finding)
        answer = Answer()
        try:
            if replayable:
                search.ask_replay(context, answer, stale, entry, model)
            if stale is not None:
                search.add_live_evidence(context, answer, stale, entry)
                finding.evidence.operands.append(describe(stale.tensor, "saved tensor"))
        finally:
            _write_into(finding, answer)
            self.findings.publish_safely(finding)
        return finding

    def _entry_of(self, stale: Stale | None) -> Entry | None:
        entries = self.context.recorder.log.entries
        made_by = (e for e in reversed(entries) if stale and e.first_node <= stale.node_number)
        return next(made_by, None)

    def _latest_model(self) -> AuditedModel:
        entries = self.context.recorder.log.entries
        called = (model for entry in reversed(entries) for model in entry.models)
        model: AuditedModel = next(called, None) or next(iter(self.context.models))
        return model


def _write_into(finding: Finding, answer: Answer) -> None:
    finding.diagnosing = False
    finding.evidence.notes.extend(map(printable, answer.notes))
    subject = "a tensor"
    if answer.tensor is not None:
        subject = finding.cause.tensor = printable(answer.tensor)
    saver = "backward still needed it"
    if answer.saved is not None:
        set_saved_site(finding, answer.saved.stack)
        saver = f"{sites.short(sites.user_line(answer.saved.stack))} had saved it for backward"
    if answer.writer is None:
        finding.summary = printable(f"{subject} was written in place, but {saver}")
        return
    kind, place, op = answer.writer
    finding.cause.writer = kind
    if op is not None:
        finding.cause.op = op
    set_place(finding, place)
    who = {"user": op or "a write", "optimizer": "the optimizer"}.get(
        kind, "DDP's buffer broadcast"
    )
    line = sites.short(sites.user_line(place.stack))
    finding.summary = printable(f"{who} at {line} overwrote {subject}, but {saver}")
    finding.evidence.why = "Backward needs the value that the tensor had when it was saved."
    finding.evidence.fix = WRITE_FIXES[kind]


def _add_note(error: BaseException, note: str) -> None:
    if hasattr(error, "add_note"):
        error.add_note(note)
    elif error.args and isinstance(error.args[0], str):  # Python 3.10 has no notes.
        error.args = (f"{error.args[0]}\n{note}", *error.args[1:])
