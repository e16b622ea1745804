"""A backward that fails on a version conflict: which tensor, who saved it, and who wrote it."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import Node

from gradaudit import graph, sites, torch_internals
from gradaudit.detecting.context import Context, set_place, set_saved_site
from gradaudit.detecting.steps import can_replay_alone
from gradaudit.host.deadline import Deadline, termination_deferred
from gradaudit.origins.hints import WRITE_FIXES
from gradaudit.replay.rerun import Replay
from gradaudit.replay.tracer import Birth, Operation, Tracer
from gradaudit.sites import Place, printable
from gradaudit.torch_internals.engine import node_number, running_node
from gradaudit.torch_internals.saved import saved_tensors, unpack_error
from gradaudit.torch_internals.tensors import reserve_storage_key, storage_key, version_of
from gradaudit.values import describe
from gradaudit.watch.model import AuditedModel
from gradaudit.watch.tape import BACKWARD, MODEL, Entry
from gradaudit.watch.updates import parameters_of
from gradaudit_protos.v1.ingest_pb2 import Finding

_CONFLICT = "modified by an inplace operation"
_VERSIONS = re.compile(r"is at version (\d+); expected version (\d+)")


class Stale(NamedTuple):
    """A saved tensor that has been written since."""

    node_number: int
    node_name: str
    tensor: Tensor
    error: str


class Writer(NamedTuple):
    kind: str
    place: Place
    op: str | None = None


@dataclass(slots=True)
class Answer:
    saved: Place | None = None
    writer: Writer | None = None
    # It counts only if nothing wrote the tensor before this step.
    late_writer: Writer | None = None
    tensor: str | None = None
    notes: list[str] = field(default_factory=list)


class _WriteTracer(Tracer):
    def __init__(self, deadline: Deadline) -> None:
        super().__init__(deadline)
        self.writes: dict[int, list[tuple[int, Writer]]] = {}
        self.names: dict[int, str] = {}
        self.written_by: dict[int, int] = {}
        self.last_started: Node | None = None
        self._reserved: list[object] = []

    def note_source(self, tensor: Tensor, *, argument: str = "", name: str = "") -> None:
        if name and (key := storage_key(tensor)):
            self.names[key] = name
            self._reserved.append(reserve_storage_key(tensor))

    def before_backward(self, nodes: list[Node]) -> None:
        super().before_backward(nodes)
        for node in nodes:
            node.register_prehook(self._note_started)

    def _note_started(self, _gradients: Any) -> None:
        self.last_started = running_node()

    def run(self, operation: Operation) -> Any:
        for tensor in operation.written:
            if key := storage_key(tensor):
                writer = Writer("user", self.position().place, operation.facts.name)
                self.writes.setdefault(key, []).append((self.operations, writer))
                self.written_by[self.operations] = key
                self._reserved.append(reserve_storage_key(tensor))
        return super().run(operation)

    def writer_after(self, storage: int, birth: Birth) -> Writer | None:
        writes = self.writes.get(storage, [])
        return next((writer for at, writer in writes if at > birth.operation), None)


class Conflicts:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._known: dict[tuple[sites.Stack, str], tuple[Finding, str]] = {}

    def backward_raised(self, error: BaseException, roots: list[Tensor]) -> None:
        text = str(error)
        if _CONFLICT not in text or not self._context.models or hasattr(error, "_gradaudit"):
            return
        setattr(error, "_gradaudit", True)  # noqa: B010
        # A script that catches the error meets it on every step.
        key = (sites.current_stack(), _VERSIONS.sub("", text))
        if key not in self._known:
            with termination_deferred():
                self._known[key] = self._diagnose(text, roots)
        else:
            self._known[key][0].count += 1
            self._context.reporter.publish(self._known[key][0], at_once=False)
        _add_note(error, self._known[key][1])

    def _diagnose(self, text: str, roots: list[Tensor]) -> tuple[Finding, str]:
        context = self._context
        replayable = torch_internals.has(torch_internals.REPLAY)
        stale = _find_stale(roots, text) if replayable else None
        entry = self._entry_of(stale)
        model = self._model_of(entry)
        step = context.recorder.step_of(stale.node_number) if stale else None
        finding = context.new_finding(model, "version_conflict", "error", step)
        finding.summary = "a tensor that backward needs was written in place"
        finding.diagnosing = True
        if versions := _VERSIONS.search(text):
            evidence = finding.evidence
            evidence.current_version, evidence.saved_version = map(int, versions.groups())
        context.reporter.publish(finding)
        context.reporter.wait_until_spooled()
        answer = Answer()
        try:
            if replayable:
                self._replay(answer, stale, entry, model)
            if stale is not None:
                self._add_live_evidence(answer, stale, entry)
                finding.evidence.operands.append(describe(stale.tensor, "saved tensor"))
        finally:
            _write_into(finding, answer)
            context.reporter.publish(finding)
            context.reporter.wait_until_spooled()
        return finding, f"gradaudit: {finding.summary}. {finding.evidence.fix}".strip()

    def _entry_of(self, stale: Stale | None) -> Entry | None:
        entries = self._context.recorder.tape.entries
        made_by = (e for e in reversed(entries) if stale and e.first_node <= stale.node_number)
        return next(made_by, None)

    def _model_of(self, entry: Entry | None) -> AuditedModel:
        entries = self._context.recorder.tape.entries
        earlier = [each for each in entries if entry is None or each.number <= entry.number]
        models = (model for each in reversed(earlier) for model in each.models)
        fallback: AuditedModel = next(iter(self._context.models.values()))
        return next(models, fallback)

    def _replay(
        self,
        answer: Answer,
        stale: Stale | None,
        entry: Entry | None,
        model: AuditedModel,
    ) -> None:
        context = self._context
        entries = context.recorder.tape.entries
        last = entries[-1] if entries else None
        # The graph hides the node when it lies in a checkpoint or a compiled region.
        hidden = stale is None or "CompiledFunction" in stale.node_name
        chosen = [e for e in entries if e.kind != BACKWARD or (hidden and e is last)]
        if last is None or not can_replay_alone(chosen):
            answer.notes.append("This rank cannot replay the step alone.")
            return
        deadline = Deadline(context.options.diagnose_seconds)
        tracer = _WriteTracer(deadline)
        replay = Replay(chosen, list(context.models.values()), model.device, deadline, tracer)
        kept = [slot for each in chosen for slot in each.outputs if slot and each.models]
        kept += last.inputs

        def look() -> None:
            roots = [*replay.roots, *(replay.values[s] for s in kept if s in replay.values)]
            nodes = list(graph.nodes_behind(roots))
            if hidden:
                failed = replay.error is not None and _CONFLICT in str(replay.error)
                node = tracer.last_started if failed else None
                matches = [(node, _stale_storage(node, tracer))] if node else []
            else:
                assert stale is not None
                matches = _counterparts(stale, entry, nodes, replay)
            _conclude(answer, matches, tracer)
            if stale is not None and entry is None and answer.writer is None:
                # An earlier step saved it, so any write of this step comes after.
                storage = replay.sandbox.storage_for.get(storage_key(stale.tensor))
                answer.late_writer = tracer.writer_after(storage or 0, Birth(Place(), 0))

        replay.run(kept, look)
        if replay.failure and answer.saved is None:
            answer.notes.append(f"The replay of the step stopped: {replay.failure}.")

    def _add_live_evidence(self, answer: Answer, stale: Stale, entry: Entry | None) -> None:
        """Writes outside the model were heard as they happened, in earlier steps too."""
        context = self._context
        storage = storage_key(stale.tensor)
        named = context.tensor_named(storage)
        answer.tensor = named[1] if named else answer.tensor
        if answer.saved is None and entry is not None and not entry.models:
            answer.saved = Place(entry.stack)
        if answer.writer is not None:
            return
        for write in context.recorder.writes:
            optimizer = write.optimizer() if write.optimizer else None
            storages = write.storages
            if optimizer is not None:
                storages = frozenset(map(storage_key, parameters_of(optimizer)))
            if write.before_node > stale.node_number and storage in storages:
                answer.writer = Writer("optimizer" if optimizer else "user", Place(write.stack))
                return
        answer.writer = answer.late_writer
        is_buffer = (
            answer.writer is None and named is not None and not isinstance(named[2], nn.Parameter)
        )
        for later in context.recorder.tape.entries if is_buffer else ():
            if later.kind == MODEL and later.first_node > stale.node_number and later.sync_wrote:
                answer.writer = Writer("ddp_buffer_sync", Place(later.stack))
                return


def _find_stale(roots: list[Tensor], text: str) -> Stale | None:
    """Backward runs the latest node first, and fails on the first that is stale."""
    versions = _VERSIONS.search(text)
    found = [
        Stale(node_number(node), node.name(), saved.tensor, error)
        for node in graph.nodes_behind(roots)
        for saved in saved_tensors(node)
        if (versions is None or version_of(saved.tensor) == int(versions[1]))
        and _CONFLICT in (error := unpack_error(node, saved.name))
    ]
    same = [each for each in found if each.error.partition(" Hint")[0] in text]
    return max(same or found, key=lambda each: each.node_number, default=None)


def _counterparts(
    stale: Stale, entry: Entry | None, nodes: list[Node], replay: Replay
) -> list[tuple[Node, int]]:
    """The replay's nodes that may be the one that failed, each with the storage that it saved."""
    found = [
        (node, storage_key(saved.tensor), saved.name)
        for node in nodes
        if node.name() == stale.node_name
        for saved in saved_tensors(node)
        if saved.tensor.shape == stale.tensor.shape
    ]
    stand_in = replay.sandbox.storage_for.get(storage_key(stale.tensor))
    found = [each for each in found if each[1] == stand_in] or found
    if entry in replay.first_nodes:
        number = replay.first_nodes[entry] + stale.node_number - entry.first_node
        found = [each for each in found if node_number(each[0]) == number] or found
    written = [each for each in found if _CONFLICT in unpack_error(each[0], each[2])]
    return [(node, storage) for node, storage, _ in written or found]


def _stale_storage(node: Node, tracer: _WriteTracer) -> int:
    birth = tracer.births.get(node_number(node), Birth(Place(), 0))
    for saved in saved_tensors(node):
        storage = storage_key(saved.tensor)
        stale = _CONFLICT in unpack_error(node, saved.name)
        if stale and tracer.writer_after(storage, birth):
            return storage
    # The node of a write to a view shows nothing, but what it saved is what that op wrote.
    return tracer.written_by.get(birth.operation, 0) if "CopySlices" in node.name() else 0


def _conclude(answer: Answer, matches: list[tuple[Node, int]], tracer: _WriteTracer) -> None:
    """Name a line only if every candidate leads to it."""
    births = [
        (birth, storage)
        for node, storage in matches
        if (birth := tracer.births.get(node_number(node)))
    ]
    if len({sites.user_line(birth.place.stack) for birth, _ in births}) == 1:
        answer.saved = births[0][0].place
    writers = [tracer.writer_after(storage, birth) for birth, storage in births]
    if writers and len({each and sites.user_line(each.place.stack) for each in writers}) == 1:
        answer.writer = writers[0]
    if len(names := {tracer.names.get(storage) for _, storage in births}) == 1:
        answer.tensor = names.pop()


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
