"""Which tensor a failed backward needed, who saved it, and who wrote it."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import Node

from gradaudit import sites
from gradaudit.deadline import Deadline
from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.steps import can_replay_alone, why_no_replay
from gradaudit.detectors.version_conflict.write_tracer import Writer, WriteTracer
from gradaudit.diagnose.replay.rerun import Replay
from gradaudit.diagnose.replay.tracer import Creation
from gradaudit.hooks.live import parameters_of
from gradaudit.model.audited import AuditedModel
from gradaudit.record.entries import BACKWARD, MODEL, OP, Entry
from gradaudit.sites import Place
from gradaudit.tensors import graph
from gradaudit.torch_internals.engine import node_number
from gradaudit.torch_internals.saved import saved_tensors, unpack_error
from gradaudit.torch_internals.tensors import storage_key, version_of

CONFLICT = "modified by an inplace operation"
VERSIONS = re.compile(r"is at version (\d+); expected version (\d+)")


class Stale(NamedTuple):
    """A saved tensor that has been written since."""

    node_number: int
    node_name: str
    tensor: Tensor
    error: str


@dataclass(slots=True)
class Answer:
    saved: Place | None = None
    writer: Writer | None = None
    # It counts only if nothing wrote the tensor before this step.
    late_writer: Writer | None = None
    tensor: str | None = None
    notes: list[str] = field(default_factory=list)


def ask_replay(
    context: Context,
    answer: Answer,
    stale: Stale | None,
    entry: Entry | None,
    model: AuditedModel,
) -> None:
    entries = context.recorder.log.entries
    last = entries[-1] if entries else None
    # The graph hides the node when it lies in a checkpoint or a compiled region.
    hidden = stale is None or "CompiledFunction" in stale.node_name
    chosen = [e for e in entries if e.kind != BACKWARD or (hidden and e is last)]
    if last is None or not can_replay_alone(chosen, made_up_weights=True):
        answer.notes.append(why_no_replay(context, chosen))
        return
    deadline = Deadline(context.options.diagnose_seconds)
    tracer = WriteTracer(deadline)
    backends = [each.backend for each in context.models]
    # Which line writes what does not depend on the values, unless they choose between branches.
    made_up = not can_replay_alone(chosen)
    replay = Replay(
        chosen,
        backends,
        model.backend.device,
        deadline,
        tracer,
        for_an_error=True,
        made_up_weights=True,
    )
    kept = [slot for each in chosen for slot in each.outputs if slot and each.models]
    kept += last.inputs

    def look() -> None:
        roots = [*replay.roots, *(replay.values[s] for s in kept if s in replay.values)]
        nodes = list(graph.nodes_behind(roots))
        if hidden:
            failed = replay.error is not None and CONFLICT in str(replay.error)
            node = tracer.last_started if failed else None
            matches = [(node, _stale_storage(node, tracer))] if node else []
        else:
            assert stale is not None
            matches = _counterparts(stale, entry, nodes, replay, must_recur=made_up)
        _conclude(answer, matches, tracer)
        if stale is not None and entry is None and answer.writer is None:
            # An earlier step saved it, so any write of this step comes after.
            storage = replay.tensors.storage_for.get(storage_key(stale.tensor))
            answer.late_writer = tracer.writer_after(storage or 0, Creation(Place(), 0))

    replay.run(kept, look)
    if replay.failure and answer.saved is None:
        answer.notes.append(f"The replay of the step stopped: {replay.failure}.")


def add_live_evidence(context: Context, answer: Answer, stale: Stale, entry: Entry | None) -> None:
    """Writes outside the model were recorded as they happened, in earlier steps too."""
    storage = storage_key(stale.tensor)
    named = context.models.tensor_in(storage)
    answer.tensor = named[0] if named else answer.tensor
    if answer.saved is None and entry is not None and (entry.kind == OP or not entry.models):
        answer.saved = Place(entry.stack)
    if answer.writer is not None:
        return
    for write in context.recorder.log.writes:
        optimizer = write.optimizer() if write.optimizer else None
        storages = write.storages or frozenset()
        if optimizer is not None:
            storages = frozenset(map(storage_key, parameters_of(optimizer)))
        if write.before_node > stale.node_number and storage in storages:
            answer.writer = Writer("optimizer" if optimizer else "user", Place(write.stack))
            return
    answer.writer = answer.late_writer
    is_buffer = (
        answer.writer is None and named is not None and not isinstance(named[1], nn.Parameter)
    )
    for later in context.recorder.log.entries if is_buffer else ():
        if later.kind == MODEL and later.first_node > stale.node_number and later.sync_wrote:
            answer.writer = Writer("ddp_buffer_sync", Place(later.stack))
            return


def find_stale(roots: list[Tensor], text: str) -> Stale | None:
    """Backward runs the latest node first, and fails on the first that is stale."""
    versions = VERSIONS.search(text)
    found = [
        Stale(node_number(node), node.name(), saved.tensor, error)
        for node in graph.nodes_behind(roots)
        for saved in saved_tensors(node)
        if (versions is None or version_of(saved.tensor) == int(versions[1]))
        and CONFLICT in (error := unpack_error(node, saved.name))
    ]
    same = [each for each in found if each.error.partition(" Hint")[0] in text]
    return max(same or found, key=lambda each: each.node_number, default=None)


def _counterparts(
    stale: Stale, entry: Entry | None, nodes: list[Node], replay: Replay, *, must_recur: bool
) -> list[tuple[Node, int]]:
    """The replay's nodes that may be the one that failed, each with the storage that it saved."""
    found = [
        (node, storage_key(saved.tensor), saved.name)
        for node in nodes
        if node.name() == stale.node_name
        for saved in saved_tensors(node)
        if saved.tensor.shape == stale.tensor.shape
    ]
    stand_in = replay.tensors.storage_for.get(storage_key(stale.tensor))
    found = [each for each in found if each[1] == stand_in] or found
    if entry in replay.first_nodes:
        number = replay.first_nodes[entry] + stale.node_number - entry.first_node
        found = [each for each in found if node_number(each[0]) == number] or found
    written = [each for each in found if CONFLICT in unpack_error(each[0], each[2])]
    if must_recur:  # Or else it has saved the very tensor, which the script wrote in between.
        found = [each for each in found if each[1] == stand_in]
    return [(node, storage) for node, storage, _ in written or found]


def _stale_storage(node: Node, tracer: WriteTracer) -> int:
    creation = tracer.creations.get(node_number(node), Creation(Place(), 0))
    for saved in saved_tensors(node):
        storage = storage_key(saved.tensor)
        stale = CONFLICT in unpack_error(node, saved.name)
        if stale and tracer.writer_after(storage, creation):
            return storage
    # The node of a write to a view shows nothing, but what it saved is what that op wrote.
    return tracer.written_by.get(creation.operation, 0) if "CopySlices" in node.name() else 0


def _conclude(answer: Answer, matches: list[tuple[Node, int]], tracer: WriteTracer) -> None:
    """Name a line only if every candidate leads to it."""
    creations = [
        (creation, storage)
        for node, storage in matches
        if (creation := tracer.creations.get(node_number(node)))
    ]
    if len({sites.user_line(creation.place.stack) for creation, _ in creations}) == 1:
        answer.saved = creations[0][0].place
    writers = [tracer.writer_after(storage, creation) for creation, storage in creations]
    if writers and len({each and sites.user_line(each.place.stack) for each in writers}) == 1:
        answer.writer = writers[0]
    if len(names := {tracer.names.get(storage) for _, storage in creations}) == 1:
        answer.tensor = names.pop()
