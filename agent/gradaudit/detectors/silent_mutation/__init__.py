"""A saved tensor that changes before backward reads it, without PyTorch noticing."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from gradaudit import sites
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.deep import Audit, DeepDetector, Operation, WholeCall
from gradaudit.detectors.base.detector import Backward
from gradaudit.detectors.base.findings import set_place, set_saved_site
from gradaudit.detectors.base.write_fixes import WRITE_FIXES
from gradaudit.detectors.silent_mutation.mutations import Mutations, Saved, Write
from gradaudit.hooks import operations
from gradaudit.hooks.live import parameters_of
from gradaudit.hooks.route import handle
from gradaudit.model.audited import AuditedModel
from gradaudit.model.registry import AuditedOptimizer
from gradaudit.sites import Place, printable
from gradaudit.tensors.operands import describe
from gradaudit.torch_internals.tensors import storage_key


class SilentMutation(DeepDetector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._audit: Audit | None = None
        self._mutations: Mutations | None = None
        # By the kind of writer: what to call once its write is over.
        self._after_write: dict[str, Callable[[], None] | None] = {}

    def audit_began(self, audit: Audit) -> None:
        if not audit.model.backend.audits_deeply():
            return
        report = functools.partial(self._report, audit.model)
        self._audit = audit
        self.set_busy(True)
        self._mutations = Mutations(report, functools.partial(handle, self.guarded))

    def audit_ended(self) -> None:
        self._audit, self._mutations, self._after_write = None, None, {}
        self.set_busy(False)

    def model_returned(self) -> None:
        if self._mutations is not None:
            self._mutations.skip_nodes()

    def before_operation(self, operation: Operation) -> None:
        audit, mutations = self._audit, self._mutations
        if audit is None or mutations is None:
            return
        mutations.look_outside()
        self._after_write.pop("user", None)
        if operation.written:
            self._after_write["user"] = mutations.before_write(
                operation.written,
                lambda: Write("user", audit.place(), operation.name),
                rebinds=operation.name == operations.SET_DATA,
            )

    def after_operation(self, operation: Operation, outputs: list[Tensor], result: Any) -> None:
        self._end_write("user")
        if self._mutations is not None and operation.name in ("numpy", "__array__"):
            self._mutations.note_shared(operation.args[0])
        self._note_new_nodes(outputs)

    def whole_call_ended(self, call: WholeCall, outputs: list[Tensor]) -> None:
        self._note_new_nodes(outputs)

    def _note_new_nodes(self, outputs: list[Tensor]) -> None:
        if self._audit and self._mutations and not self._audit.inside_function:
            self._mutations.note_new_nodes(outputs)

    def saving_hooks(self, hooks: Any) -> None:
        if self._mutations is not None:
            wrapped = self._mutations.wrap_hooks(hooks.pack_hook, hooks.unpack_hook)
            hooks.pack_hook, hooks.unpack_hook = wrapped

    def before_buffer_sync(self, model: AuditedModel) -> None:
        buffers = (each for root in model.network.roots for each in root.buffers())
        self._begin_write("ddp_buffer_sync", buffers)

    def after_buffer_sync(self) -> None:
        self._end_write("ddp_buffer_sync")

    def before_backward(self, backward: Backward) -> None:
        if self._mutations is not None:
            self._mutations.before_backward(backward.keeps_graph)

    def before_update(self, update: AuditedOptimizer) -> None:
        if self._mutations is not None:
            self._begin_write("optimizer", parameters_of(update.optimizer))

    def after_update(self, update: AuditedOptimizer) -> None:
        self._end_write("optimizer")

    def _begin_write(self, writer: str, targets: Iterable[Tensor]) -> None:
        if self._mutations is not None:
            write = Write(writer, Place(sites.current_stack()))
            self._after_write[writer] = self._mutations.before_write(targets, lambda: write)

    def _end_write(self, writer: str) -> None:
        if after := self._after_write.pop(writer, None):
            after()

    def _report(self, model: AuditedModel, saved: Saved, tensor: Tensor) -> None:
        context, write = self.context, saved.write
        named = context.models.tensor_in(saved.storage)
        named = named or context.models.tensor_in(storage_key(tensor))
        name = printable(named[0]) if named else None
        if context.options.ignores("silent_mutation", name, write.place.module if write else None):
            return
        place = sites.user_line(write.place.stack) if write else None
        _, step = context.recorder.log.call_before(saved.node_number) or (None, None)
        if (finding := self.findings.once("silent_mutation", model, place, step)) is None:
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
        self.findings.publish(finding)
